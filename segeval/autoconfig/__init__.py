"""Detection of how inputs are read: first the references alone, then each rater and each model."""
