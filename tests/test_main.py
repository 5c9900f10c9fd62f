import json
import shlex
import subprocess
import sys

import pytest

import imgclf
from imgclf.main import main
from imgclf.runs.tables import read_table
from tests import color_images


def test_readme_command_reaches_expected_olivetti_accuracy(tmp_path, capsys):
    assert main(["--config=configs/olivetti.py", "--config.train.epochs=80", f"--workdir={tmp_path}"]) == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (metrics["parameters"], metrics["train"]["n"], metrics["test"]["n"]) == (446_110, 360, 40)
    assert metrics["test"]["accuracy"] >= 0.85
    assert f"Test accuracy: {metrics['test']['accuracy']:.1%} (95% confidence interval" in capsys.readouterr().out


def test_version_option_prints_project_version(tmp_path):
    command = [sys.executable, "-m", "imgclf.main", "--version"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, f"imgclf {imgclf.__version__}\n", "")


def test_stored_command_reproduces_predictions(tmp_path):
    data_directory = color_images.write_dataset(tmp_path / "my data")
    arguments = [str(data_directory), "--config=fruits", "--config.data.classes=green,blü e"]
    arguments += [f"--config.{key}={value}" for key, value in color_images.SETTINGS.items()]
    assert main([*arguments, f"--workdir={tmp_path}/first"]) == 0
    command = shlex.split(json.loads((tmp_path / "first" / "config.json").read_text())["command"])
    assert main([*command[1:], f"--workdir={tmp_path}/second"]) == 0
    expected, actual = ((tmp_path / name / "predictions.csv").read_bytes() for name in ("first", "second"))
    assert actual == expected


def test_inspect_lists_every_file_when_train_rejects_dataset(tmp_path, capsys):
    data_directory = color_images.write_dataset(tmp_path / "data", images_per_class=2)
    for name in ("a.png", "b.png", "c.png"):
        (data_directory / "green" / name).write_bytes(b"")
    assert main([str(data_directory), "--config=vehicles", f"--workdir={tmp_path}/run"]) == 2
    assert main(["inspect", str(data_directory), "--config=vehicles", f"--workdir={tmp_path}/output"]) == 0
    assert "green/a.png" in capsys.readouterr().out
    statuses = sorted(row["status"] for row in read_table(tmp_path / "output" / "files.csv"))
    assert statuses == ["skipped"] * 3 + ["used"] * 6
    assert json.loads((tmp_path / "output" / "details" / "data.json").read_text())["augmentation"]


def test_summary_counts_parameters_without_allocation(capsys):
    assert main(["summary", "--config=olivetti", "--config.model.dense=1000000,1000000"]) == 0
    assert capsys.readouterr().out.split()[-1] == f"{520 + 25_050 + 801 * 10**6 + 10**12 + 10**6 + 40 * 10**6 + 40:,}"


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("trian", "Did you mean train?"),
        ("--config=olivetti --config.train.epoch=3", "Did you mean train.epochs?"),
        ("--config=olivetti --seed=3", "Did you mean --config.seed?"),
        ("--config=olivetti --config.seed", "needs a value"),
        ("--config=olivetti --config.train.epochs=1e9", "train.epochs"),
        ("--config=olivetti --config.model.dense=1e30", "model.dense"),
        ("--config=olivetti --config.model.filters=1e30,8", "model.filters"),
        ("--config=olivetti --config.model.kernel=1e12", "model.kernel"),
        ("--config=vehicles", "CarND-Vehicle-Detection"),
        ("--config=fruits", "Fruits-360"),
        ("--config=planes_cars", "--config.data.path="),
        ("--config=tongue", "King and Ferragne"),
        ("predict", "RUN"),
        ("predict . a.png", "not a run directory"),
        ("--config=olivetti --workdir=/dev/null/run", "/dev/null/run"),
    ],
)
def test_invalid_input_prints_one_line_and_returns_2(command_line, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(command_line.split()) == 2
    (error_line,) = capsys.readouterr().err.splitlines()
    assert message in error_line
    assert not list(tmp_path.iterdir())


def test_large_libraries_are_imported_lazily(tmp_path):
    script = """
import sys
from imgclf.main import main
assert main(["--help"]) == 0
assert not {"jax", "numpy"} & set(sys.modules)
assert main(["inspect", "--config=olivetti"]) == 0
assert "jax" not in sys.modules
assert main(["--config=olivetti", "--config.train.epochs=1"]) == 0
assert not {"tensorflow", "scipy.stats"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_tilde_in_option_expands_to_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(color_images.write_dataset(tmp_path / "data", images_per_class=3))
    (tmp_path / "custom.py").write_text("from imgclf import default_config as get_config")
    assert main(["--config", "~/custom.py", "inspect", ".", "--workdir=~/output"]) == 0
    assert (tmp_path / "output" / "files.csv").exists()


def test_unencodable_characters_are_escaped_on_stdout(tmp_path, monkeypatch, color_directory):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-m", "imgclf.main", "inspect", color_directory]
    assert b"bl\\xfc e" in subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout
