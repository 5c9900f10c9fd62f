"""Image decoding, intensity scaling and resizing."""
