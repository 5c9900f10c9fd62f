import sys

import pytest

import imgclf
from imgclf.arguments import parse_arguments
from imgclf.config import flatten_config
from imgclf.settings import SETTINGS


@pytest.mark.parametrize(
    ("key", "raw_value", "expected"),
    [
        ("model.dense", "64,32", (64, 32)),
        ("model.dense", "(64, 32,)", (64, 32)),
        ("model.dense", "[7]", (7,)),
        ("model.dense", "", ()),
        ("data.classes", "('Kiwi', 'Red apple')", ("Kiwi", "Red apple")),
        ("data.classes", '"cats, big",dogs', ("cats, big", "dogs")),
        ("data.classes", (3, 5), ("3", "5")),
        ("model.batch_norm", "True,false", (True, False)),
        ("model.activation", "TanH", "tanh"),
        ("optimizer.learning_rate", "1e-2", 0.01),
        ("split.seed", "3", 3),
        ("split.seed", "None", None),
    ],
)
def test_setting_value_parses_and_round_trips(key, raw_value, expected):
    assert imgclf.load_config(None, {key: raw_value})[key] == expected
    assert SETTINGS[key].parse_value(key, SETTINGS[key].format_value(expected)) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.epoch": 3}, "Did you mean train.epochs?"),
        ({"learning_rate": 3}, "Did you mean optimizer.learning_rate?"),
        ({"model.activation": "tanhh"}, "Did you mean tanh?"),
        ({"train.epochs": "2.5"}, "train.epochs must be an integer"),
        ({"train.batch_size": 0}, "train.batch_size must be at least 1"),
        ({"split.test": 20}, "split.test must be at least 0 and below 1"),
        ({"optimizer.learning_rate": "nan"}, "optimizer.learning_rate must be"),
        ({"data.label_pattern": "("}, "not a valid regular expression"),
        ({"data.group_pattern": "s[0-9]+"}, "must contain a capture group"),
        ({"model.kernel": "3,3,3"}, "3 values for the 2 layers"),
        ({"split.folds": 1}, "split.folds must be at least 2"),
        ({"model.module": "my.Net"}, "model.module must be a function"),
        ({"data.size": "8,8,8"}, "data.size must be a side length"),
        ({"data.classes": "cat,cat"}, "without duplicates"),
        ({"split.folds": 2, "split.leave_one_group_out": True}, "mutually exclusive"),
        ({"finetune.blocks": 1}, "finetune.blocks requires a pretrained model.name"),
        ({"model.name": "resnet18", "data.color": "rgba"}, "model.name=resnet18 requires"),
        ({"model.name": "residual", "model.filters": 0}, "width of each stage"),
        ({"model.filters": ""}, "model.filters is empty"),
        ({"model.filters": "8,0"}, "at least 1 for each layer"),
    ],
)
def test_invalid_override_raises_descriptive_error(overrides, message):
    with pytest.raises(imgclf.UserError) as exception_info:
        imgclf.load_config(None, overrides)
    assert message in str(exception_info.value)


def test_config_file_error_reports_line_number(tmp_path):
    config_path = tmp_path / "custom.py"
    config_path.write_text("import imgclf\n\ndef get_config():\n    imgclf.default_config().train.epoch = 3\n")
    with pytest.raises(imgclf.UserError, match=r"custom\.py, line 4: .*epochs"):
        imgclf.load_config(config_path)


def test_config_file_imports_sibling_modules(tmp_path):
    (tmp_path / "sibling.py").write_text("OVERRIDES = {'train.epochs': 7}\n")
    source = "import imgclf, sibling\ndef get_config():\n    return imgclf.load_config(None, sibling.OVERRIDES)\n"
    (tmp_path / "custom.py").write_text(source)
    assert imgclf.load_config(tmp_path / "custom.py").train.epochs == 7
    assert str(tmp_path) not in sys.path


def test_bundled_configs_load_from_any_working_directory(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.chdir(tmp_path)
    config_paths = sorted((pytestconfig.rootpath / "configs").glob("*.py"))
    assert config_paths
    for path in config_paths:
        expected = flatten_config(imgclf.load_config(path))
        assert flatten_config(imgclf.load_config(path.stem)) == expected
        assert flatten_config(imgclf.load_config(f"configs/{path.name}")) == expected


def test_unknown_config_name_suggests_closest_match():
    with pytest.raises(imgclf.UserError, match=r"Did you mean olivetti\?"):
        imgclf.load_config("oliveti")


@pytest.mark.parametrize(
    "command_line",
    [
        "train my/data --config=fruits --config.seed=3 --config.data.standardize=True",
        "--config.seed 3 --config.data.standardize my/data --config fruits",
        "--config fruits --config.data.standardize True --config.data.path=my/data train --config.seed=3",
    ],
)
def test_parser_accepts_arguments_in_any_order(command_line):
    options = parse_arguments(command_line.split())
    assert (options.command, options.config) == ("train", "fruits")
    assert options.overrides == {"seed": "3", "data.standardize": "True", "data.path": "my/data"}
