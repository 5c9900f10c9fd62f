"""Reuse of trial results, failure records and compiled programs."""

import flax.linen as nn
import jax
import pytest

from imgclf import Experiment
from imgclf.runs.results import read_json, write_json
from imgclf.training.loop import Trainer
from tests import synthetic
from tests.sweeps.synthetic_sweep import read_untimed_tables, run_reference_sweep, run_sweep

DIVERGING_RATE = 1e30


@pytest.fixture
def compiled_functions():
    """The function name of each program that JAX compiles or loads from its disk cache."""
    names = []

    def record_event(event, duration, fun_name="", **_):
        if event.endswith("/backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_event)


def list_failure_counts(result):
    return [variant["failed"] for variant in result.comparison["variants"]]


def test_sweep_runs_only_new_or_corrupt_trials(tmp_path, fitted_configs):
    expected = read_untimed_tables(run_reference_sweep(tmp_path / "reference").folder)
    directory = run_reference_sweep(tmp_path / "extended", vary={"optimizer.learning_rate": [1e-6, 0.01]}).folder
    fitted_configs.clear()
    run_reference_sweep(directory)
    assert [config.optimizer.learning_rate for config in fitted_configs] == [0.03] * 6
    next(directory.glob("trials/*.npz")).write_bytes(b"truncated")
    run_reference_sweep(directory)
    assert len(fitted_configs) == 7
    assert read_untimed_tables(directory) == expected


def test_diverged_variant_is_recorded_once_and_other_variants_complete(tmp_path, fitted_configs):
    variants = {
        "baseline": {},
        "diverged": {"optimizer.learning_rate": DIVERGING_RATE},
        "underfitted": {"optimizer.learning_rate": 1e-6},
    }
    for _ in range(2):
        result = run_sweep(tmp_path, Experiment(synthetic.create_config(), variants=variants, seeds=2))
        _, diverged, underfitted = result.comparison["variants"]
        assert (diverged["failed"], diverged["accuracy"], len(fitted_configs)) == (2, None, 6)
    assert "non-finite" in diverged["trials"][0]["error"]
    assert underfitted["difference"]["mean"] < 0


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Failed to allocate 8 GiB."), "ran out of memory."),
        (MemoryError("host allocation failed"), "ran out of memory."),
        (RuntimeError("device unavailable"), "RuntimeError: device unavailable"),
    ],
    ids=["device_memory", "host_memory", "other"],
)
def test_sweep_retries_transient_failure_but_not_divergence(tmp_path, monkeypatch, fitted_configs, error, message):
    experiment = Experiment(
        synthetic.create_config(), vary={"optimizer.learning_rate": [0.03, 0.5, DIVERGING_RATE]}, seeds=2
    )
    directory, iterate_states = tmp_path / "retried", Trainer.iterate_states

    def iterate_states_until_error(trainer, *args):
        for state_and_step in iterate_states(trainer, *args):
            yield state_and_step
            if trainer.problem.hyperparameters.optimizer.learning_rate == 0.5:
                raise error

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "iterate_states", iterate_states_until_error)
        result = run_sweep(directory, experiment)
    assert list_failure_counts(result) == [0, 2, 2]
    assert message in result.comparison["variants"][1]["trials"][0]["error"]
    failures = [read_json(path) for path in directory.glob("trials/*.failed.json")]
    assert [failure["would_recur"] for failure in failures if message in failure["error"]] == [False] * 2

    fitted_configs.clear()
    assert list_failure_counts(run_sweep(directory, experiment)) == [0, 0, 2]
    assert [config.optimizer.learning_rate for config in fitted_configs] == [0.5] * 2
    assert read_untimed_tables(directory) == read_untimed_tables(run_sweep(tmp_path / "reference", experiment).folder)


def test_sweep_retries_out_of_memory_failure_in_format_1(tmp_path, fitted_configs):
    experiment = Experiment(synthetic.create_config(), vary={"optimizer.learning_rate": [0.03]}, seeds=1)
    run_sweep(tmp_path, experiment)
    (result_path,) = tmp_path.glob("trials/*.npz")
    result_path.unlink()
    write_json(result_path.with_suffix(".failed.json"), {"error": "The device ran out of memory.", "would_recur": True})
    assert list_failure_counts(run_sweep(tmp_path, experiment)) == [0]
    assert len(fitted_configs) == 2


def test_modified_module_invalidates_trial_result(tmp_path, fitted_configs):
    def create_module_factory(scale, initializer):
        class Linear(nn.Module):
            @nn.compact
            def __call__(self, x):
                return nn.Dense(3, kernel_init=initializer)(scale * x.reshape(len(x), -1))

        return lambda class_count: Linear()

    zeros, ones = nn.initializers.zeros, nn.initializers.ones
    for scale, initializer, expected_count in [(1, zeros, 1), (1, zeros, 1), (2, zeros, 2), (2, ones, 3)]:
        vary = {"model.module": [create_module_factory(scale, initializer)]}
        run_sweep(tmp_path, synthetic.create_config(), vary=vary, seeds=1)
        assert len(fitted_configs) == expected_count


def test_trials_with_different_hyperparameters_share_training_program(tmp_path, compiled_functions):
    vary = {
        "optimizer.learning_rate": [0.03, 0.01],
        "optimizer.momentum": [0.5, 0.9],
        "optimizer.weight_decay": [0.01, 0.1],
        "train.label_smoothing": [0.1, 0.2],
        "augment.rotation": [10, 20],
        "augment.shift": [0, 0.1],
        "augment.shear": [0, 10],
        "augment.zoom": [0, 0.1],
        "augment.brightness": [0.1, 0.2],
        "augment.contrast": [0, 0.2],
    }
    # No other test uses this layer width, so the baseline's program is not in the memory cache.
    baseline = {key: values[0] for key, values in vary.items()} | {"optimizer.name": "sgd", "model.dense": 11}
    result = run_sweep(tmp_path, synthetic.create_config(**baseline), vary=vary, one_at_a_time=True, seeds=2)
    assert list_failure_counts(result) == [0] * (1 + len(vary))
    assert not any(variant["same_as_baseline"] for variant in result.comparison["variants"])
    assert compiled_functions.count("jit(apply_train_steps)") == 1
