"""Detection of suspected misreadings. It runs after scoring and never changes a score."""
