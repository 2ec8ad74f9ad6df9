"""Metrics as pure functions of counts, distances and matches."""
