"""What is particular to Composable Kernel's attention example."""
