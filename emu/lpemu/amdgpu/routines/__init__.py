"""The compiled loops of the machine. Each module is imported only to compile it."""
