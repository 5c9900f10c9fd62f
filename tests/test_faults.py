"""Signals, I/O errors and invalid inputs produce either the correct result or a one-line error, without data loss."""

import os
import random
import resource
import shutil
import signal
import struct
import subprocess
import sys
import time
import zlib

import numpy as np
import pytest

from imgclf.data.labels import MAX_CLASSES
from imgclf.data.sources.tables import MAX_TABLE_BYTES
from imgclf.estimators import from_scratch
from imgclf.main import main
from imgclf.runs.tables import read_table
from imgclf.training.step import initialize_variables
from tests import synthetic
from tests.data.on_disk import write_images, write_two_classes

SETTINGS = synthetic.SETTINGS | {"train.epochs": 80, "model.dropout": 0.1, "augment.rotation": 10, "data.classes": ""}
CONFIG_FLAGS = ["--config=fruits", *(f"--config.{key}={value}" for key, value in SETTINGS.items())]


@pytest.fixture(scope="module")
def train_arguments(tmp_path_factory):
    data_path = tmp_path_factory.mktemp("data") / "data.npz"
    np.savez(data_path, **synthetic.create_arrays())
    return [str(data_path), *CONFIG_FLAGS]


@pytest.fixture(scope="module")
def expected_predictions(train_arguments, tmp_path_factory):
    """The bytes of predictions.csv from an uninterrupted run."""
    run_directory = tmp_path_factory.mktemp("uninterrupted")
    assert main([*train_arguments, f"--workdir={run_directory}"]) == 0
    return (run_directory / "predictions.csv").read_bytes()


def start_command(*arguments, cwd, limits=(), prefix=()):
    """`limits` holds (resource, limit) pairs for setrlimit, and `prefix` is a command that wraps the interpreter."""
    script = (
        f"import resource, sys\nfor resource_id, limit in {list(limits)}:\n"
        "    resource.setrlimit(resource_id, (limit, limit))\n"
        "from imgclf.main import main\nsys.exit(main())"
    )
    command = [*prefix, sys.executable, "-c", script, *arguments]
    return subprocess.Popen(command, cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for_exit(process):
    """Returns the exit status and the last line of standard error."""
    stderr = process.communicate(timeout=240)[1]
    assert "Traceback" not in stderr
    return process.returncode, stderr.splitlines()[-1]


def list_checkpoints(directory):
    paths = directory.glob("runs/*/checkpoints/unfinished/model/*")
    return sorted((path for path in paths if path.name.isdigit()), key=lambda path: int(path.name))


def interrupt_training(arguments, directory, signal_number, delay_seconds=0.0):
    """Starts or resumes training, signals it `delay_seconds` after two new checkpoints, and returns the exit status."""
    observed_paths = set(list_checkpoints(directory))
    target_count = len(observed_paths) + 2
    # A checkpoint after every device call makes it likely that the signal arrives during a save.
    process = start_command(*arguments, "--config.train.checkpoint_seconds=0", cwd=directory)
    while len(observed_paths := observed_paths | set(list_checkpoints(directory))) < target_count:
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)
    time.sleep(delay_seconds)
    process.send_signal(signal_number)
    return wait_for_exit(process)[0]


def test_run_resumes_after_sigkill_sigint_and_sigterm(train_arguments, expected_predictions, tmp_path):
    generator = random.Random(0)
    for signal_number, expected_status in (*[(signal.SIGKILL, -9)] * 3, (signal.SIGINT, 130), (signal.SIGTERM, 143)):
        delay_seconds = generator.uniform(0, 0.1)
        assert interrupt_training(train_arguments, tmp_path, signal_number, delay_seconds) == expected_status
    assert "Resuming" in start_command(*train_arguments, cwd=tmp_path).communicate()[1]
    (run_directory,) = (tmp_path / "runs").iterdir()
    assert (run_directory / "predictions.csv").read_bytes() == expected_predictions


def test_corrupt_checkpoint_falls_back_to_previous(train_arguments, expected_predictions, tmp_path, monkeypatch):
    assert interrupt_training(train_arguments, tmp_path, signal.SIGTERM) == 143
    data_paths = list(list_checkpoints(tmp_path)[-1].glob("arrays/**/d/*"))
    assert data_paths
    for path in data_paths:
        path.write_bytes(path.read_bytes()[:20])
    # With a different initializer seed, the predictions match only if training resumes from a checkpoint.
    monkeypatch.setattr(
        from_scratch, "initialize_variables", lambda network, seed: initialize_variables(network, seed + 1)
    )
    (run_directory,) = (tmp_path / "runs").iterdir()
    assert main([*train_arguments, f"--workdir={run_directory}"]) == 0
    assert (run_directory / "predictions.csv").read_bytes() == expected_predictions


# RLIMIT_FSIZE simulates a full disk. These limits fail the write of the checkpoint or of a later file.
@pytest.mark.parametrize("max_file_bytes", [12_000, 20_000, 40_000])
def test_run_resumes_after_failed_write(train_arguments, expected_predictions, tmp_path, max_file_bytes):
    run_directory, limits = tmp_path / "run", [(resource.RLIMIT_FSIZE, max_file_bytes)]
    status, error_line = wait_for_exit(start_command(*train_arguments, "--workdir=run", cwd=tmp_path, limits=limits))
    assert status == 2
    assert "same command again" in error_line
    assert "run/" in error_line
    assert not (run_directory / "report.html").exists()
    assert main([*train_arguments, f"--workdir={run_directory}"]) == 0
    assert (run_directory / "predictions.csv").read_bytes() == expected_predictions


def test_read_only_directory_supports_predict_and_rejects_train(train_arguments, tmp_path):
    # File permissions apply to root only without CAP_DAC_OVERRIDE.
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if prefix and not shutil.which("setpriv"):
        pytest.skip("root requires setpriv to drop CAP_DAC_OVERRIDE")
    directory = tmp_path / "read_only"
    assert main([str(write_two_classes(directory / "data")), *CONFIG_FLAGS, f"--workdir={directory}/run"]) == 0
    for path in [directory, *directory.rglob("*")]:
        path.chmod(0o555)
    process = start_command(*train_arguments, "--workdir=read_only/new", cwd=tmp_path, prefix=prefix)
    status, error_line = wait_for_exit(process)
    assert status == 2
    assert "read_only/new: Permission denied" in error_line
    arguments = "predict", "read_only/run", "read_only/data", "--output=output.csv"
    assert start_command(*arguments, cwd=tmp_path, prefix=prefix).communicate()[1] == ""
    assert len(list(read_table(tmp_path / "output.csv"))) == 10


@pytest.mark.parametrize(
    ("filenames", "message"),
    [
        ([], "no images"),
        (["cat/1.png", "cat/2.png"], "only one class"),
        (["cat/1.png", "dog/1.png"], "No image can be held out"),
    ],
)
def test_insufficient_data_prints_one_line(tmp_path, capsys, filenames, message):
    (tmp_path / "data").mkdir()
    assert main([str(write_images(tmp_path / "data", *filenames)), *CONFIG_FLAGS, f"--workdir={tmp_path}/run"]) == 2
    (error_line,) = capsys.readouterr().err.splitlines()
    assert message in error_line
    assert not (tmp_path / "run").exists()


def test_unicode_and_special_characters_are_preserved_in_predictions(tmp_path):
    classes = ["a b", "café", "кошка", "猫 [1]"]
    filenames = [f"{class_name}/né {index}*.png" for class_name in classes for index in range(6)]
    data_directory = write_images(tmp_path / "mes données", *filenames)
    run_directory = tmp_path / "résultat [1] 猫 100% a\\b"
    assert main([str(data_directory), *CONFIG_FLAGS, f"--workdir={run_directory}"]) == 0
    assert main(["predict", str(run_directory), str(data_directory), f"--output={tmp_path}/réponses.csv"]) == 0
    rows = list(read_table(tmp_path / "réponses.csv"))
    assert (len(rows), [column[2:] for column in rows[0] if column.startswith("p_")]) == (24, classes)


def test_oversized_inputs_are_rejected_within_memory_limit(tmp_path):
    header = b"IHDR" + struct.pack(">IIBBBBB", 40_000, 40_000, 8, 2, 0, 0, 0)
    header_chunk = b"\0\0\0\x0d" + header + struct.pack(">I", zlib.crc32(header))
    oversized_png = b"\x89PNG\r\n\x1a\n" + header_chunk + b"\0\0\0\0IDAT\x35\xaf\x06\x1e"
    (write_two_classes(tmp_path / "images") / "cat" / "oversized.png").write_bytes(oversized_png)
    with (tmp_path / "table.csv").open("wb") as file:
        file.truncate(MAX_TABLE_BYTES + 1)
    class_count = MAX_CLASSES + 1
    np.savez(tmp_path / "classes.npz", images=np.zeros((class_count, 8, 8), np.uint8), labels=np.arange(class_count))

    def start_inspection(data_path):
        arguments = "inspect", data_path, "--config=olivetti", f"--workdir=inspect-{data_path}"
        limits = [(resource.RLIMIT_DATA, 2**30)]
        return start_command(*arguments, cwd=tmp_path, limits=limits, prefix=["env", "OMP_NUM_THREADS=1"])

    for data_path in ("table.csv", "classes.npz"):
        status, error_line = wait_for_exit(start_inspection(data_path))
        assert status == 2
        assert "exceeds the limit" in error_line
    start_inspection("images").communicate()
    skip_reasons = {row["path"]: row["reason"] for row in read_table(tmp_path / "inspect-images" / "files.csv")}
    assert "exceeds the limit" in skip_reasons["cat/oversized.png"]


def test_object_array_is_not_unpickled(tmp_path, capsys):
    marker_path = tmp_path / "unpickled"

    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    labels = np.array([DirectoryCreator()] * 90)
    np.savez(tmp_path / "data.npz", images=synthetic.create_arrays()["images"], labels=labels)
    assert main([str(tmp_path / "data.npz"), *CONFIG_FLAGS, f"--workdir={tmp_path}/run"]) == 2
    assert "data.npz" in capsys.readouterr().err
    assert not marker_path.exists()
