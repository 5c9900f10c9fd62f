import itertools

import pytest

from imgclf.inference.prediction import predict_images


def test_first_prediction_does_not_consume_all_sources(color_run, color_directory):
    named_sources = itertools.repeat(("name", next(color_directory.rglob("*.png"))), 100_000)
    _, probabilities = next(predict_images(color_run.classifier, named_sources))
    assert probabilities.sum() == pytest.approx(1)
    assert len(list(named_sources)) > 50_000
