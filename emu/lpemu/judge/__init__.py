"""Verdicts, explanations, budgets and the search for a recipe, for any kind of problem."""
