import numpy as np
import pytest

from imgclf.training.optimizers import Optimizer
from tests import synthetic

PARAMS = {"kernel": np.array([[1.0, -2.0]], np.float32), "bias": np.array([3.0], np.float32)}
GRADIENTS = {"kernel": np.array([[3.0, 0.0]], np.float32), "bias": np.array([-4.0], np.float32)}


def create_optimizer(**settings):
    overrides = {f"optimizer__{name}": value for name, value in settings.items()}
    return Optimizer.from_config(synthetic.create_config(**overrides))


@pytest.mark.parametrize(
    ("settings", "step_count", "expected"),
    [
        ({"name": "sgd"}, 1, [-0.3, 0, 0.4]),
        ({"name": "sgd", "momentum": 0.9}, 2, [-0.57, 0, 0.76]),
        ({"name": "sgd", "clip_norm": 1.0}, 1, [-0.06, 0, 0.08]),
        ({"name": "sgd", "weight_decay": 0.5}, 1, [-0.35, 0.1, 0.4]),
        ({"name": "adam"}, 1, [-0.1, 0, 0.1]),
        ({"name": "adam", "weight_decay": 0.5}, 1, [-0.1, 0.1, 0.1]),
        ({"name": "adamw", "weight_decay": 0.5}, 1, [-0.15, 0.1, 0.1]),
        ({"name": "rmsprop"}, 1, [-(0.1**0.5), 0, 0.1**0.5]),
    ],
)
def test_updates_match_analytic_values(settings, step_count, expected):
    transformation = create_optimizer(**settings).create_transformation(0.1)
    optimizer_state = transformation.init(PARAMS)
    for _ in range(step_count):
        updates, optimizer_state = transformation.update(GRADIENTS, optimizer_state, PARAMS)
    np.testing.assert_allclose([*updates["kernel"][0], *updates["bias"]], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "completed_fractions", "expected"),
    [
        ("constant", [0, 0.9], [2, 2]),
        ("cosine", [0, 0.5, 1], [2, 1, 0]),
        ("one_cycle", [0, 0.3, 0.65, 1], [0.08, 2, 1, 0]),
    ],
)
def test_schedule_scales_peak_learning_rate(schedule, completed_fractions, expected):
    optimizer = create_optimizer(schedule=schedule, learning_rate=2)
    actual = [float(optimizer.compute_learning_rate(np.float32(fraction))) for fraction in completed_fractions]
    assert actual == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("name", ["adam", "adamw"])
def test_adam_matches_keras_update_rule_for_small_gradients(name):
    optimizer, params = create_optimizer(name=name), {"bias": np.zeros(1, np.float32)}
    first_moment = second_moment = 0
    optimizer_state = optimizer.create_transformation(0.1).init(params)
    for step, gradient in enumerate([1e-6, -3e-6, 2e-7, 5e-6], 1):
        first_moment, second_moment = 0.9 * first_moment + 0.1 * gradient, 0.999 * second_moment + 0.001 * gradient**2
        expected = -0.1 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step) * first_moment / (np.sqrt(second_moment) + 1e-7)
        updates, optimizer_state = optimizer.create_transformation(0.1, step - 1).update(
            {"bias": np.float32([gradient])}, optimizer_state, params
        )
        assert updates["bias"][0] == pytest.approx(expected, rel=1e-4)


def test_weight_decay_excludes_token_embeddings():
    params = {"stem": {name: np.ones((1, 2, 2), np.float32) for name in ("class_token", "positions", "kernel")}}
    transformation = create_optimizer(name="adamw", weight_decay=0.5).create_transformation(0.1)
    gradients = {"stem": {name: 0 * leaf for name, leaf in params["stem"].items()}}
    updates, _ = transformation.update(gradients, transformation.init(params), params)
    assert [name for name, update in updates["stem"].items() if update.any()] == ["kernel"]
