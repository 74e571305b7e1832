"""Golden files, and readers for the tensors that users hold."""
