"""Background compilation, with a cache of programs in memory and on disk."""

import functools
import hashlib
import os
import threading
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from imgclf.host.cache_directory import get_cache_directory
from imgclf.host.cpu import get_processor_features
from imgclf.runtime.execution import is_cpu_backend

_DISK_CACHE_BYTES = 2**29
_MAX_PROGRAM_COUNT = 256
# Autotuning is disabled because the kernel that it selects can differ between compilations.
_DETERMINISTIC_OPTIONS = {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}
_programs: dict[Hashable, Future] = {}
_trace_lock = threading.Lock()
_compile_pool = ThreadPoolExecutor(thread_name_prefix="compile")


def compile_program_async(
    function: Callable[..., Any],
    static_arguments: Hashable,
    *args: Any,
    donate: bool = False,
    deterministic: bool = True,
) -> Future:
    """Traces `function(static_arguments, *args)` and compiles it in the background. `args` may be abstract arrays.

    The future's result takes `args`. With `donate`, it donates the buffers of `args[0]`.
    """
    leaves, structure = jax.tree.flatten(args)
    shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    key = (function, static_arguments, structure, shapes, jax.config.jax_default_device, deterministic)
    with _trace_lock:
        # A failure is not cached, because a compilation that ran out of memory can succeed later.
        if key not in _programs or (_programs[key].done() and _programs[key].exception()):
            _enable_disk_cache()
            jitted_function = jax.jit(function, static_argnums=0, donate_argnums=(1,) if donate else ())
            options = _DETERMINISTIC_OPTIONS if deterministic and not is_cpu_backend() else None
            _programs[key] = _compile_pool.submit(
                _compile_program, jitted_function.lower(static_arguments, *args), function.__name__, options
            )
            if len(_programs) > _MAX_PROGRAM_COUNT:
                del _programs[next(iter(_programs))]
        return _programs[key]


def call_program(function: Callable[..., Any], static_arguments: Hashable, *args: Any, donate: bool = False) -> Any:
    return compile_program_async(function, static_arguments, *args, donate=donate).result()(*args)


def _compile_program(lowered_program: Any, function_name: str, options: dict[str, Any] | None) -> Any:
    """Replaces a corrupt entry of the disk cache, about which JAX would otherwise warn in every process."""
    warnings.filterwarnings("error", f"Error reading persistent compilation cache entry for 'jit_{function_name}'")
    try:
        return lowered_program.compile(options)
    except UserWarning:
        for path in Path(jax.config.jax_compilation_cache_dir).glob(f"jit_{function_name}-*"):
            path.unlink(missing_ok=True)
        return lowered_program.compile(options)


@functools.cache
def _enable_disk_cache() -> None:
    if jax.config.jax_compilation_cache_dir:
        return
    # Code compiled for another processor can crash, and clusters share home directories between processors.
    directory = get_cache_directory("programs") / hashlib.sha256(get_processor_features().encode()).hexdigest()[:12]
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    if os.access(directory, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_compilation_cache_max_size", _DISK_CACHE_BYTES)
