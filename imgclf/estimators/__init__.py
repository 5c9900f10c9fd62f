"""Procedures that fit a classifier to a partition of a dataset."""
