"""Plumbing with no numerics: records as plain data, argument checks, progress and atomic writes."""
