"""The silicon: how each matrix unit sums, its exp2, and the evidence for both."""
