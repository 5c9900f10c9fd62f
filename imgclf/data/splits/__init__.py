"""Leak-free assignment of samples to splits and folds."""
