import pytest

import imgclf
from imgclf.models.registry import build_network
from imgclf.runtime import execution
from tests import synthetic
from tests.models.custom_modules import ConvolutionalModule


def create_plan(config):
    network = build_network(config, 3, "matmul")
    return execution.plan_execution(network, config.train.batch_size, 1000, accumulation=1, deterministic=True)


@pytest.mark.parametrize(
    ("config_name", "overrides", "core_count", "expected"),
    [
        ("fruits", {}, 1, 1),
        ("fruits", {}, 2, 2),
        ("fruits", {}, 64, 4),
        ("fruits_tuned", {"train.batch_size": 7}, 64, 1),
        ("fruits", {"model.dense": 1024}, 64, 1),
        ("fruits", {"model.batch_norm": True}, 64, 1),
        ("fruits", {"data.size": 128, "model.dense": 2}, 64, 1),
        ("planes_cars", {}, 64, 1),
    ],
)
def test_shard_count_depends_on_cores_and_network(monkeypatch, config_name, overrides, core_count, expected):
    monkeypatch.setattr(execution, "get_core_count", lambda: core_count)
    assert create_plan(imgclf.load_config(config_name, overrides)).shard_count == expected


def test_xla_convolution_on_cpu_uses_one_step_per_call():
    assert create_plan(synthetic.create_config(model__module=ConvolutionalModule)).steps_per_call == 1
    assert create_plan(synthetic.create_config(model__name="cnn")).steps_per_call > 1
