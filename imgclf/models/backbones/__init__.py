"""Pretrained architectures and their published weights."""
