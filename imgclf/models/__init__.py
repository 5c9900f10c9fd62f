"""Network architectures. This is the only package that imports Flax."""
