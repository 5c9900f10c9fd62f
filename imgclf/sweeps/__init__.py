"""Experiments, their trials, and the comparison of variants."""
