"""The validated, frozen protocol and its presets."""
