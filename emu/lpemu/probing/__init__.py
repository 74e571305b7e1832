"""Measuring a device: fitting a target to its matrix unit, and a recipe to a kernel."""
