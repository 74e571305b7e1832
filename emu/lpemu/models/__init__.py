"""What narrow formats cost a whole language model."""
