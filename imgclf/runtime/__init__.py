"""Devices, compilation, checkpoints and signals."""
