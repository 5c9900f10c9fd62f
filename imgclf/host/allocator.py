"""Garbage collector and malloc options for the command line. The Python API does not change them."""

import ctypes
import gc
import platform

# mallopt parameters, from glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def configure_allocators() -> None:
    """Sets the garbage collection threshold and glibc's malloc options. Must be called before any thread starts."""
    # Imports allocate about a million long-lived objects, and traversing them in each collection slows startup.
    gc.set_threshold(100_000)
    # XLA allocates temporary buffers on every call. If free() returns them to the operating system, the page faults
    # of the next call can take a quarter of the run time.
    if platform.libc_ver()[0] == "glibc":
        for option, value in {_ARENA_MAX: 1, _MMAP_MAX: 0, _TRIM_THRESHOLD: 2**29}.items():
            ctypes.CDLL(None).mallopt(option, value)
