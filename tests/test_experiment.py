import pytest

from imgclf import Experiment, UserError
from imgclf.sweeps.experiment import load_experiment


def expand_variants(base="olivetti", **fields):
    experiment = Experiment(base, **fields)
    return experiment.expand_variants(experiment.load_base_config())


def list_variant_names(**fields):
    return [variant.name for variant in expand_variants(**fields)]


def test_grid_contains_each_combination_once():
    assert list_variant_names(vary={"model.activation": ["relu", "tanh", "relu"], "optimizer.name": "sgd,adam"}) == [
        "activation=relu optimizer=sgd",
        "activation=relu optimizer=adam",
        "activation=tanh optimizer=sgd",
        "activation=tanh optimizer=adam",
    ]


def test_one_at_a_time_starts_with_base_and_skips_base_values():
    vary = {"model.activation": "tanh,relu", "train.epochs": [5]}
    assert list_variant_names(vary=vary, one_at_a_time=True) == ["base", "activation=relu", "epochs=5"]


@pytest.mark.parametrize("values", ["[64,32],128,[]", "(64, 32), 128, ()", [(64, 32), 128, ()]])
def test_vary_accepts_list_values(values):
    variants = expand_variants(vary={"model.dense": values})
    assert [variant.config.model.dense for variant in variants] == [(64, 32), (128,), ()]


def test_search_samples_log_uniformly_and_extends_shorter_search():
    vary = {"optimizer.learning_rate": "1e-5..1e-1", "model.dense": "8..512", "model.activation": "relu,gelu"}
    base, *sampled_variants = expand_variants(vary=vary, search=200)
    learning_rates = [variant.config.optimizer.learning_rate for variant in sampled_variants]
    assert not base.changes
    assert 1e-5 <= min(learning_rates) < max(learning_rates) <= 1e-1
    assert 80 < sum(learning_rate < 1e-3 for learning_rate in learning_rates) < 120
    assert all(8 <= variant.config.model.dense[0] <= 512 for variant in sampled_variants)
    assert list_variant_names(vary=vary, search=5)[1:] == [variant.name for variant in sampled_variants[:5]]


def test_settings_apply_to_variant_from_other_config():
    variants = {"baseline": {}, "tuned": "fruits_tuned"}
    _, tuned_variant = expand_variants("fruits", variants=variants, settings={"train.epochs": 2}, folds=3)
    assert (tuned_variant.config.train.epochs, tuned_variant.config.split.folds) == (2, 3)
    assert tuned_variant.changes["model.filters"] == "32,32"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "no variants"),
        ({"vary": {"split.folds": "2,3"}}, "changes split.folds"),
        ({"vary": {"data.classes": "[1,2],[1,3]"}}, "changes data.classes"),
        ({"variants": {"a": {}, "b": "vehicles"}}, "Variant b changes data.path"),
        ({"vary": {"seed": "0,1"}}, "--seeds"),
        ({"vary": {"activation": "relu"}}, "Did you mean model.activation"),
        ({"vary": {"model.activation": "relu,tahn"}}, "Did you mean tanh"),
        ({"vary": {"model.activation": ""}}, "no values"),
        ({"vary": {"model.dropout": "0..0.5"}}, "--search"),
        ({"vary": {"model.dropout": "0..0.5"}, "search": 0}, "search must be at least 1"),
        ({"vary": {"model.dropout": "0,0.5"}, "search": 2, "one_at_a_time": True}, "mutually exclusive"),
        ({"vary": {"model.kernel": "[3,3,3]"}}, "Variant kernel=3,3,3: model.kernel"),
        ({"vary": {"train.epochs": range(1, 999), "train.batch_size": range(1, 999)}}, "exceeds 5,000"),
        ({"vary": ["model.activation"]}, "dictionaries"),
    ],
)
def test_invalid_experiment_raises_descriptive_error(fields, message):
    with pytest.raises(UserError, match=message):
        expand_variants(**fields)


def test_bundled_experiments_define_multiple_variants(pytestconfig):
    experiment_paths = sorted((pytestconfig.rootpath / "experiments").glob("*.py"))
    assert experiment_paths
    for experiment in map(load_experiment, experiment_paths):
        assert len(experiment.expand_variants(experiment.load_base_config())) > 1
