import os
import subprocess
import sys

import numpy as np
import pytest

from imgclf.runtime import compilation

PROGRAM = """
import jax, numpy as np
from imgclf.runtime.compilation import call_program
level = jax.config.jax_logging_level
def scale_array(factor, x): return factor * x
assert call_program(scale_array, 2, np.ones(1, np.float32))[0] == 2
assert jax.config.jax_logging_level == level
"""


def test_truncated_cache_entry_is_replaced_without_warning(tmp_path):
    def run_program():
        environment = os.environ | {"IMGCLF_CACHE": str(tmp_path)}
        return subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True, capture_output=True).stderr

    run_program()
    (entry_path,) = tmp_path.glob("programs/*/jit_scale_array-*-cache")
    entry_path.write_bytes(entry_path.read_bytes()[:20])
    assert b"persistent compilation cache" not in run_program()
    assert entry_path.stat().st_size > 20


def test_failed_compilation_is_retried(monkeypatch):
    def scale_array(factor, x):
        return factor * x

    def raise_memory_error(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(compilation, "_compile_program", raise_memory_error)
        with pytest.raises(MemoryError):
            compilation.call_program(scale_array, 3, np.float32(2))
    assert compilation.call_program(scale_array, 3, np.float32(2)) == 6
