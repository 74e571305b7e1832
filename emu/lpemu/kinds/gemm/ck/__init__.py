"""What is particular to Composable Kernel's GEMMs."""
