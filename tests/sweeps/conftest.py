import pytest

from imgclf.estimators.estimator import Estimator


@pytest.fixture
def fitted_configs(monkeypatch):
    """The config of each call of `Estimator.fit_classifier`."""
    configs, fit_classifier = [], Estimator.fit_classifier

    def record_config(estimator, *args):
        configs.append(estimator.config)
        return fit_classifier(estimator, *args)

    monkeypatch.setattr(Estimator, "fit_classifier", record_config)
    return configs
