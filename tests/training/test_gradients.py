"""Batch shards and microbatches produce the gradient of the full batch."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import pytest

from imgclf.runtime import execution
from tests import synthetic
from tests.training.small_model import assert_variables_close, create_problem, fit_small_model, get_untimed_records

# The last batch has 6 of 22 samples, so some shards contain only padding.
SETTINGS = {
    "model__name": "cnn",
    "model__filters": "8,4",
    "model__dropout": 0.2,
    "augment__rotation": 20,
    "optimizer__name": "sgd",
    "train__batch_size": 22,
    "train__epochs": 2,
}


def assert_shard_layouts_match(directory, overrides):
    """Requires a process with four CPU devices from `configure_cpu_devices`."""
    config = synthetic.create_config(**SETTINGS | overrides)
    plan = create_problem(config).plan
    assert plan.mesh.device_count == plan.shard_count > 1
    parallel_classifier, parallel_history = fit_small_model(directory / "parallel", config)
    with jax.default_device(jax.devices()[0]):
        plan = create_problem(config).plan
        assert plan.mesh.device_count == 1 < plan.shard_count
        sequential_classifier, sequential_history = fit_small_model(directory / "sequential", config)
    assert_variables_close(sequential_classifier.variables, parallel_classifier.variables)
    assert get_untimed_records(sequential_history) == get_untimed_records(parallel_history)

    with mock.patch.object(execution, "get_core_count", return_value=1):
        config = synthetic.create_config(**SETTINGS)
        assert create_problem(config).plan.shard_count == 1
        unsharded_classifier, _ = fit_small_model(directory / "unsharded", config)
    assert_variables_close(parallel_classifier.variables, unsharded_classifier.variables, atol=1e-5)


@pytest.mark.parametrize("overrides", [{}, {"train__accumulation": 2, "data__feed": "tfdata"}])
def test_parallel_and_sequential_shards_are_identical_and_match_full_batch(tmp_path, overrides):
    script = f"""
from imgclf.runtime import execution
execution.get_core_count = lambda: 4
execution.configure_cpu_devices()
from pathlib import Path
from tests.training.test_gradients import assert_shard_layouts_match
assert_shard_layouts_match(Path({str(tmp_path)!r}), {overrides})
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True, timeout=240)


def test_accumulation_matches_full_batch(tmp_path):
    def fit_variables(accumulation):
        overrides = {"optimizer__name": "sgd", "augment__rotation": 10, "train__batch_size": 16}
        config = synthetic.create_config(**overrides, train__accumulation=accumulation)
        assert len(create_problem(config).plan.batch_positions) == accumulation
        return fit_small_model(tmp_path / str(accumulation), config)[0].variables

    assert_variables_close(fit_variables(3), fit_variables(1), atol=1e-5)
