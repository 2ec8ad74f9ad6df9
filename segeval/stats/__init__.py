"""Descriptive statistics, bootstrap intervals and significance tests on plain arrays."""
