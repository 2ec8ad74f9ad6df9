"""The `Results` object: assembling, loading, printing and exporting it."""
