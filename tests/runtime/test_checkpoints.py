import json

import jax
import numpy as np
import pytest

from imgclf.errors import OutOfMemoryError
from imgclf.runtime import checkpoints
from imgclf.runtime.checkpoints import CheckpointManager, CorruptCheckpointError, restore_checkpoint, save_checkpoint

ARRAYS = {"kernel": np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)}


def test_record_bit_flip_is_detected(tmp_path):
    save_checkpoint(tmp_path / "model", ARRAYS, {"temperature": 1.5, "classes": ["a", "b"]})
    path = tmp_path / "model" / "record" / "metadata"
    original_bytes = path.read_bytes()
    assert checkpoints.read_checkpoint_record(tmp_path / "model")["temperature"] == 1.5
    for byte_index, byte in enumerate(original_bytes):
        path.write_bytes(original_bytes[:byte_index] + bytes([byte ^ 1]) + original_bytes[byte_index + 1 :])
        with pytest.raises(CorruptCheckpointError):
            checkpoints.read_checkpoint_record(tmp_path / "model")


def test_swapped_array_blocks_are_detected(tmp_path):
    save_checkpoint(tmp_path / "original", ARRAYS, {})
    save_checkpoint(tmp_path / "swapped", {"kernel": np.roll(ARRAYS["kernel"], 16, axis=0)}, {})
    original_path, swapped_path = (tmp_path / name / "record" / "metadata" for name in ("original", "swapped"))
    assert json.loads(original_path.read_text())["checksum"] == json.loads(swapped_path.read_text())["checksum"]
    swapped_path.write_bytes(original_path.read_bytes())
    np.testing.assert_array_equal(restore_checkpoint(tmp_path / "original", ARRAYS)["kernel"], ARRAYS["kernel"])
    with pytest.raises(CorruptCheckpointError):
        restore_checkpoint(tmp_path / "swapped", ARRAYS)


@pytest.mark.parametrize("error", [MemoryError(), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 1 GB")])
def test_memory_error_in_restore_does_not_restart_training(tmp_path, monkeypatch, error):
    def raise_error():
        raise RuntimeError("restore failed") from error

    manager = CheckpointManager(tmp_path)
    manager.save_step(1, ARRAYS, {})
    monkeypatch.setattr(checkpoints, "_create_checkpointer", raise_error)
    with pytest.raises(OutOfMemoryError):
        manager.restore_latest_checkpoint(ARRAYS)
