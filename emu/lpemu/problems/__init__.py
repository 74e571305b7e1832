"""What to compute: tensors, masks, sinks and descales, and generators for them."""
