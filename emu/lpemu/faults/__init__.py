"""The catalogue of known faults, and the search for the one that explains an output."""
