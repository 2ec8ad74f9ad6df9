"""One module per file format, each with an `open_image(path)`; `io.files.FORMATS` selects it."""
