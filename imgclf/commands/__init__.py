"""One module per command. The Python API consists of these functions."""
