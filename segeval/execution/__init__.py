"""Execution of scoring tasks: workers, clusters, the journal and the reference cache."""
