"""Files and arrays to masks."""
