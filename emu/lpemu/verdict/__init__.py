"""Limits derived from the data, the check that applies them, and error budgets."""
