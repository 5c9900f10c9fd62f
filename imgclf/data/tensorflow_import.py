"""Lazy import of TensorFlow, which takes several seconds and most of a gigabyte of memory."""

import contextlib
import functools
import os
from typing import Any


@functools.cache
def import_tensorflow() -> Any:
    """Returns TensorFlow with logging suppressed and accelerators hidden, so that their memory is available to JAX."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # oneDNN is unused, and its log message ignores the log level.
    import tensorflow as tf

    with contextlib.suppress(RuntimeError):  # Raised if the caller has already initialized TensorFlow's devices.
        for device_type in ("GPU", "TPU"):
            tf.config.set_visible_devices([], device_type)
    return tf
