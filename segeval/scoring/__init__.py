"""Scoring of one prediction against one reference. Every score is computed through this package."""
