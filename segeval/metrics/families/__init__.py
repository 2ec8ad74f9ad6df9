"""The built-in metrics. Every module here is loaded, so a new family is one new file."""
