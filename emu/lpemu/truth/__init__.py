"""float64 answers that read like the formula."""
