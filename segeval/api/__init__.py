"""The Python interface. Each command parses its options, calls one of these, and prints."""
