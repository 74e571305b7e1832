"""Runs a torch reference in float64, and follows a careful kernel's error through it. All of it needs torch."""
