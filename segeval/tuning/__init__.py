"""Searching for post-processing and ensembles, and applying them to new predictions."""
