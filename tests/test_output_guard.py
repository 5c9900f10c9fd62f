import shutil
from pathlib import Path

import pytest

from imgclf.main import main
from imgclf.runs.tables import read_table
from scripts.store_run import FIXTURE_DIRECTORY

BENCH_ARGUMENTS = ["bench", "--config=planes_cars", "--config.data.size=4", "--batch-sizes=4", "--seconds=0.01"]


@pytest.fixture(autouse=True)
def create_user_files(tmp_path, monkeypatch):
    shutil.unpack_archive(FIXTURE_DIRECTORY / "format_1_all.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    Path("labels.csv").write_text("path,label\nimages/red/0.png,red\n")
    Path("symlink.csv").symlink_to("labels.csv")
    Path("hardlink.csv").hardlink_to("labels.csv")
    Path("run_link").symlink_to("run")
    Path("reviewed.csv").write_text("path,predicted,confidence,p_red,error,my_label\n")
    Path("notes.json").write_text('{"kind": "notes"}')
    Path("drawing.svg").write_text("<svg/>")


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_command_rejected(arguments, message, capsys):
    expected = read_all_files()
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
    assert read_all_files() == expected


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("labels.csv", "also an input"),
        ("symlink.csv", "also an input"),
        ("hardlink.csv", "also an input"),
        ("images/red/0.png", "not an output of this command"),
        ("reviewed.csv", "not an output of this command"),
        ("images", "is a directory"),
        ("run/predictions.csv", "belongs to the run"),
        ("run_link/checkpoints/new.csv", "belongs to the run"),
        ("interrupted_cnn/report.html", "belongs to the run"),
        ("sweep/trials.csv", "belongs to the run"),
    ],
)
def test_predict_rejects_protected_output(output, message, capsys):
    assert_command_rejected(["predict", "run", "labels.csv", f"--output={output}"], message, capsys)


@pytest.mark.parametrize("output", ["new.csv", "run/new.csv"])
def test_predict_replaces_previous_output_unless_input(output, capsys):
    Path(output).touch()
    for directory, row_count in (("images/red", 10), ("images", 30)):
        assert main(["predict", "run", directory, f"--output={output}"]) == 0
        assert len(list(read_table(Path(output)))) == row_count
    assert_command_rejected(["predict", "run", output, f"--output={output}"], "also an input", capsys)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*BENCH_ARGUMENTS, "--output=notes.json"], "not an output"),
        ([*BENCH_ARGUMENTS, "--output=drawing.json"], "drawing.svg exists"),
        ([*BENCH_ARGUMENTS, "--output=run/metrics.json"], "belongs to the run"),
        ([*BENCH_ARGUMENTS, "--trace=run/checkpoints"], "belongs to the run"),
        (["export", "run", "--output=interrupted_cnn/checkpoints/model"], "belongs to the run"),
        (["export", "run", "--output=labels.csv"], "already exists"),
        (["evaluate", "run", "new_images", "--workdir=run"], "another run"),
        (["inspect", "images", "--config=scratch", "--workdir=images"], "not a run directory"),
        (
            ["inspect", "images", "--config=scratch", "--workdir=interrupted_cnn/checkpoints/model"],
            "belongs to the run",
        ),
    ],
)
def test_other_commands_reject_protected_output(arguments, message, capsys):
    assert_command_rejected(arguments, message, capsys)


def test_bench_replaces_previous_output():
    for seed in (1, 2):
        assert main([*BENCH_ARGUMENTS, f"--config.seed={seed}", "--output=speed.json"]) == 0
        assert f"seed={seed}" in Path("speed.json").read_text()
