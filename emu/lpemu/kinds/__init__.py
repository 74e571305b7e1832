"""One folder for each kind of problem. Each exports its record as `kind.KIND`."""
