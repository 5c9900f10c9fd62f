"""Gradient training: the step, optimizers, augmentation, input pipelines and loops."""
