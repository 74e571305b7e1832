"""Matrices of cases, written and checked at scale."""
