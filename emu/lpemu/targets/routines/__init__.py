"""The compiled arithmetic of the targets. These modules are imported only to be compiled."""
