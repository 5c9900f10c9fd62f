"""Metrics, confidence intervals, calibration and paired comparisons, implemented in NumPy."""
