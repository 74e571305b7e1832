"""Any operation, from its reference in torch."""
