import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import imgclf
from imgclf.applicability import CONDITIONS, DataTraits, list_user_settings, reject_unused_settings
from imgclf.arguments import parse_arguments
from imgclf.config import list_bundled_configs
from imgclf.main import main
from imgclf.runs.description import create_description
from imgclf.runs.identity import find_identity_difference
from imgclf.settings import SETTINGS

EXPERIMENT_PATHS = sorted((Path(__file__).parents[1] / "experiments").glob("*.py"))


def check_config(source, overrides=None):
    reject_unused_settings(list_user_settings(source, overrides), [imgclf.load_config(source, overrides)])


def check_experiment(experiment):
    experiment.check_settings(experiment.expand_variants(experiment.load_base_config()), DataTraits(), {})


def test_conditions_refer_to_existing_settings():
    assert CONDITIONS.keys() <= SETTINGS.keys()


@pytest.mark.parametrize(
    ("source", "base_overrides", "key", "value"),
    [
        ("scratch", {}, "model.weights", "weights"),
        ("scratch", {}, "optimizer.momentum", 0.9),
        ("scratch", {}, "model.pool", "average"),
        ("scratch", {"model.name": "mlp"}, "model.batch_norm", False),
        ("scratch", {"model.module": int}, "model.activation", "tanh"),
        ("cifar10", {}, "model.dense", 32),
        ("olivetti_fast", {}, "model.dropout", 0.5),
        ("olivetti", {}, "augment.fill", "wrap"),
        ("olivetti", {"split.folds": 3}, "split.test", 0.3),
        ("default", {}, "train.epochs", 5),
        ("default", {}, "augment.rotation", 10),
        ("default", {}, "finetune.backbone_rate", 0.5),
        ("default", {"finetune.blocks": 1}, "model.dropout", 0.5),
    ],
)
def test_unused_override_is_rejected(source, base_overrides, key, value):
    check_config(source, base_overrides)
    with pytest.raises(imgclf.UserError, match=f"^{key}=.* has no effect"):
        check_config(source, base_overrides | {key: value})


def test_config_file_assignment_is_rejected_only_if_unused_in_file(tmp_path):
    path = tmp_path / "config.py"
    text = "import imgclf\ndef get_config():\n c = imgclf.load_config('{}')\n c.optimizer.momentum = 0.5\n return c"
    path.write_text(text.format("olivetti"))
    check_config(path, {"optimizer.name": "adam"})
    path.write_text(text.format("scratch"))
    check_config(path, {"optimizer.name": "sgd"})
    with pytest.raises(imgclf.UserError, match=r"optimizer\.momentum=0\.5"):
        check_config(path)


@pytest.mark.parametrize("name", list_bundled_configs())
def test_inherited_and_disabling_values_are_accepted(name):
    check_config(name)
    check_config(
        imgclf.load_config(name), {"optimizer.name": "adam", "optimizer.momentum": 0} if name != "default" else {}
    )


@pytest.mark.parametrize("path", EXPERIMENT_PATHS, ids=lambda path: path.stem)
def test_bundled_experiment_is_accepted(path):
    check_experiment(runpy.run_path(str(path))["get_config"]())


def test_sweep_requires_effect_in_some_variant():
    settings = {"optimizer.momentum": 0.9}
    check_experiment(imgclf.Experiment("scratch", settings, vary={"optimizer.name": "adam,sgd"}))
    check_experiment(imgclf.Experiment("scratch", vary={"model.name": "mlp,cnn", "model.kernel": "3,5"}))
    with pytest.raises(imgclf.UserError, match=r"optimizer\.momentum"):
        check_experiment(imgclf.Experiment("scratch", settings, vary={"optimizer.name": "adam,adamw"}))
    with pytest.raises(imgclf.UserError, match=r"optimizer\.learning_rate"):
        check_experiment(imgclf.Experiment(vary={"optimizer.learning_rate": "0.1,0.01"}))


@pytest.mark.parametrize("setting", ["group_column=patient", "encoding=cp1252", "pixel_order=column", "bands=1"])
def test_reader_setting_is_rejected_on_directories(setting, color_directory, tmp_path, capsys):
    flags = ["--config=scratch", "--config.data.size=8", f"--config.data.{setting}", f"--workdir={tmp_path}"]
    assert main(["inspect", str(color_directory), *flags]) == 2
    assert f"data.{setting} has no effect" in capsys.readouterr().err


@pytest.mark.parametrize("key", ["data.label_pattern", "data.label_column", "split.test"])
def test_setting_is_rejected_on_arrays_with_test_split(key, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (8, 8, 8), np.uint8)
    arrays = {"images": images, "labels": [0, 1] * 4, "splits": ["train"] * 6 + ["test"] * 2}
    with pytest.raises(imgclf.UserError, match=f"^{key}=.* has no effect"):
        imgclf.train("scratch", {key: 0.5 if key == "split.test" else "(a)"}, **arrays, workdir=tmp_path)


@pytest.mark.parametrize("source_name", ["data/pixels.csv", "data", "data.zip"])
def test_table_settings_are_accepted_on_pixel_table(source_name, tmp_path):
    rows = np.c_[np.arange(10) % 2, np.random.default_rng(0).integers(0, 256, (10, 64))]
    (tmp_path / "data").mkdir()
    header = ",".join(["kind", *(f"pixel{index}" for index in range(64))])
    np.savetxt(tmp_path / "data" / "pixels.csv", rows, "%d", ",", header=header, comments="")
    shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data")
    settings = {"data.path": tmp_path / source_name, "data.label_column": "kind", "data.pixel_order": "column"}
    assert imgclf.inspect("scratch", settings, workdir=tmp_path / "output", verbose=False).is_dir()


def test_group_column_is_accepted_on_directories_with_table(color_directory, tmp_path):
    directory = shutil.copytree(color_directory, tmp_path / "data")
    rows = [f"{path.relative_to(directory)},{path.stem}" for path in directory.glob("*/*.png")]
    (directory / "metadata.csv").write_text("\n".join(["file,donor", *rows]), encoding="utf-8")
    settings = {"data.path": directory, "data.group_column": "donor"}
    assert imgclf.inspect("scratch", settings, workdir=tmp_path / "output", verbose=False).is_dir()


def test_recorded_command_is_accepted_and_has_same_identity():
    config = imgclf.load_config("olivetti", {"model.name": "mlp", "optimizer.name": "adam", "split.folds": 3})
    description = create_description("train", config, config)
    overrides = parse_arguments(shlex.split(description["command"])[1:]).overrides
    check_config("default", overrides)
    repeated_description = create_description("train", None, imgclf.load_config("default", overrides))
    assert find_identity_difference(description, repeated_description) is None
    assert "optimizer.momentum" in description["unused_settings"]
