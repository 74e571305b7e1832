"""Holds a kernel's outputs to the errors that were followed through its reference. All of it needs torch."""
