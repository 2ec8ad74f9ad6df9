"""Extraction of weighted surface elements from masks, and the distances between surfaces."""
