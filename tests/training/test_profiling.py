import itertools
import types

import pytest

from imgclf.models.registry import build_network
from imgclf.training import profiling
from tests import synthetic


def test_rate_excludes_warm_up(monkeypatch):
    current_time = 0.0

    def generate_work_counts():
        nonlocal current_time
        for seconds in itertools.chain([60, 30, 1, 2, 4], itertools.repeat(2)):
            current_time += seconds
            yield 100

    monkeypatch.setattr(profiling, "time", types.SimpleNamespace(perf_counter=lambda: current_time))
    assert profiling.measure_rate(generate_work_counts(), seconds=1) == {"median": 50, "min": 25, "max": 100}


def test_flop_count_matches_analytic_value():
    network = build_network(synthetic.create_config(data__size=32, model__dense=256), 10, "xla")
    # 2 FLOPs per weight for each of the forward pass, the kernel gradient and, except in layer 1, the input gradient.
    assert profiling.count_flops_per_image(network) == pytest.approx(4 * 1024 * 256 + 6 * 256 * 10, rel=0.01)
