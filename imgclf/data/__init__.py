"""From files on disk to pixels, labels and splits without leaks."""
