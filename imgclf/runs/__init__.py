"""Selection and locking of run directories, and reading and writing of their files."""
