"""A local web viewer that shows the slices behind any row of the results."""
