"""Geometry, run-length masks and their operations."""
