"""An edit to a custom module invalidates the results of its earlier version."""

import flax.linen as nn
import pytest

import imgclf
from tests.synthetic import create_arrays, create_config


class Mlp(nn.Module):
    widths: list[int]
    initializer: nn.initializers.Initializer = nn.initializers.lecun_normal()
    inference_gain: float = 1.0

    @nn.compact
    def __call__(self, x, train):
        x = x.reshape(len(x), -1)
        for width in self.widths:
            x = nn.Dense(width, kernel_init=self.initializer)(x)
        return x if train else self.inference_gain * x


EDITS = {"initializer": {"initializer": nn.initializers.he_uniform()}, "inference code": {"inference_gain": 2.0}}


def create_overrides(**fields):
    return {"model.module": lambda class_count: Mlp([8, class_count], **fields)}


def test_train_rejects_directory_of_edited_module(tmp_path):
    def train_module(**fields):
        return imgclf.train(create_config(), create_overrides(**fields), **create_arrays(), workdir=tmp_path)

    assert train_module().metrics == train_module().metrics
    for program, fields in EDITS.items():
        with pytest.raises(imgclf.UserError, match=f"the {program} of model.module differs"):
            train_module(**fields)


def test_sweep_retrains_edited_module(tmp_path):
    for fields, trial_count in zip([{}, {}, *EDITS.values()], (1, 1, 2, 3), strict=True):
        vary = {key: [module] for key, module in create_overrides(**fields).items()}
        imgclf.sweep(create_config(), vary=vary, seeds=1, **create_arrays(), workdir=tmp_path)
        assert len(list(tmp_path.glob("trials/*.npz"))) == trial_count
