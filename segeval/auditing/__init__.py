"""The search for wrong labels, and the order in which to check predictions."""
