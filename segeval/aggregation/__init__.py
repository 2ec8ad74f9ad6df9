"""Aggregation of per-case rows into the cohort's table and summary."""
