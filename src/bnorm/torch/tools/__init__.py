"""What users call on a whole model."""
