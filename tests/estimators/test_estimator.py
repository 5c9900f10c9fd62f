import jax.numpy as jnp
import pytest

from imgclf.errors import OutOfMemoryError
from imgclf.estimators import from_scratch
from tests import synthetic
from tests.training.small_model import fit_small_model


def test_failed_allocation_names_memory_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(from_scratch, "fit_preprocessing", lambda *_: jnp.ones((2**24, 2**24)).block_until_ready())
    with pytest.raises(OutOfMemoryError, match=r"out of memory.*train\.accumulation.*train\.batch_size \(now 32\)"):
        fit_small_model(tmp_path, synthetic.create_config())
