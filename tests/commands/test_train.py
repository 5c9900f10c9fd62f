import shutil

import filelock
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import imgclf
from imgclf.runs.tables import read_table
from tests.data.test_duplicates import generate_video
from tests.synthetic import create_arrays, create_config, train_run


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_splits(finished_run):
    return [row["split"] for row in read_table(finished_run.folder / "files.csv")]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("run"))


def test_result_files_are_consistent(finished_run):
    files, predictions = (list(read_table(finished_run.folder / name)) for name in ("files.csv", "predictions.csv"))
    assert {row["path"]: row["split"] for row in files} == {row["path"]: row["split"] for row in predictions}
    for split in ("train", "validation", "test"):
        is_correct = [row["label"] == row["predicted"] for row in predictions if row["split"] == split]
        assert (finished_run.metrics[split]["n"], finished_run.metrics[split]["accuracy"]) == (
            len(is_correct),
            np.mean(is_correct),
        )
    last_record = list(read_table(finished_run.folder / "history.csv"))[-1]
    assert float(last_record["validation_accuracy"]) == pytest.approx(finished_run.metrics["validation"]["accuracy"])
    assert finished_run.metrics["parameters"] == 64 * 8 + 8 + 8 * 3 + 3
    assert set(finished_run.metrics["seconds"]) == {"load", "compile", "train", "total"}


def test_tensorboard_log_contains_every_epoch(finished_run):
    (path,) = (finished_run.folder / "tensorboard").iterdir()
    content, losses = path.read_bytes(), {}
    while content:  # A TFRecord is an 8-byte length, a 4-byte checksum, the event and a 4-byte checksum.
        length = int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        if values := {value.tag: value.simple_value for value in event.summary.value}:
            losses[event.step] = values["loss/train"]
    history = read_table(finished_run.folder / "history.csv")
    assert list(losses) == [1, 2, 3, 4]
    assert losses == pytest.approx({int(row["epoch"]): float(row["loss"]) for row in history})


def test_finished_run_is_not_overwritten(finished_run):
    expected = read_all_files(finished_run.folder)
    assert train_run(finished_run.folder).metrics == finished_run.metrics
    with pytest.raises(imgclf.UserError, match=r"train\.epochs differs \(stored: 4, requested: 5\)"):
        train_run(finished_run.folder, create_config(train__epochs=5))
    modified_images = create_arrays()["images"]
    modified_images[0, 0, 0] += 1
    with pytest.raises(imgclf.UserError, match="the data differs"):
        train_run(finished_run.folder, images=modified_images)
    assert read_all_files(finished_run.folder) == expected


def test_unrelated_directory_is_not_modified(tmp_path):
    (tmp_path / "thesis.tex").write_text("content")
    with pytest.raises(imgclf.UserError, match="not empty"):
        train_run(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_locked_directory_raises_user_error(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(imgclf.UserError, match="Another process"):
        train_run(tmp_path)


def test_default_workdir_resumes_only_unfinished_run_of_same_identity(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = train_run(None).folder
    expected = (directory / "predictions.csv").read_bytes()
    assert train_run(None).folder != directory
    for name in ("report.html", "metrics.json", "predictions.csv"):
        (directory / name).unlink()
    assert train_run(None, create_config(seed=1)).folder != directory
    assert train_run(None).folder == directory
    assert (directory / "predictions.csv").read_bytes() == expected


def test_seed_changes_split_unless_split_seed_is_set(finished_run, tmp_path):
    fixed_split_run = train_run(tmp_path / "fixed_split", create_config(seed=1, split__seed=0))
    reseeded_run = train_run(tmp_path / "reseeded", create_config(seed=1))
    assert read_splits(reseeded_run) != read_splits(finished_run) == read_splits(fixed_split_run)
    assert fixed_split_run.metrics["train"]["loss"] != finished_run.metrics["train"]["loss"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train__patience": 3, "split__validation": 0}, "train.patience=3 requires validation"),
        ({"data__positive_class": "7"}, "positive_class"),
        ({"model__dense": "3000000,3000000"}, r"requires over .* GB"),
    ],
)
def test_invalid_config_raises_before_creating_directory(tmp_path, overrides, message):
    config = create_config(**overrides)
    with pytest.raises(imgclf.UserError, match=message):
        train_run(tmp_path / "run", config)
    assert not (tmp_path / "run").exists()


def test_missing_or_corrupt_checkpoint_raises_user_error(finished_run, tmp_path):
    kernel = np.asarray(finished_run.classifier.variables["params"]["dense1"]["kernel"]).tobytes()
    files = read_all_files(finished_run.folder / "checkpoints" / "model")
    (weights_path,) = (path for path, content in files.items() if kernel in content)
    corruptions = {
        "flipped_bit": (weights_path, files[weights_path].replace(kernel, bytes([kernel[0] ^ 1]) + kernel[1:])),
        "truncated": (weights_path, files[weights_path][:100]),
        "empty_record": (finished_run.folder / "checkpoints/model/record/metadata", b""),
    }
    for name, (path, content) in corruptions.items():
        directory = shutil.copytree(finished_run.folder, tmp_path / name)
        (directory / path.relative_to(finished_run.folder)).write_bytes(content)
        with pytest.raises(imgclf.UserError, match="missing or corrupt"):
            imgclf.load_run(directory).predict(create_arrays()["images"][0])
    shutil.rmtree(directory / "checkpoints")
    with pytest.raises(imgclf.UserError, match="no checkpoints/model"):
        imgclf.load_run(directory)


def test_video_frames_reduce_effective_sample_size(tmp_path):
    frames = np.array([np.asarray(frame) for seed in (0, 2) for frame in generate_video(100, seed)])
    config = create_config(split__test=0.3, split__validation=0)
    scores = train_run(tmp_path, config, images=frames, labels=np.arange(200) // 100).metrics["test"]
    assert scores["n"] == 60
    assert scores["effective_n"] < 30


@pytest.mark.parametrize(("test_groups", "expected"), [([""] * 30, 30), (["subject"] * 30, 1)])
def test_effective_sample_size_counts_groups_and_ungrouped_images(tmp_path, test_groups, expected):
    groups, splits = [f"g{index // 2}" for index in range(60)] + test_groups, ["train"] * 60 + ["test"] * 30
    assert train_run(tmp_path, groups=groups, splits=splits).metrics["test"]["effective_n"] == expected
