"""Probability maps to masks and statistics."""
