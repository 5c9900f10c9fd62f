import signal
import subprocess
import sys
import time
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest

from imgclf import Experiment, UserError
from imgclf.commands import preparation
from imgclf.main import main
from tests import synthetic
from tests.run_tables import read_split_rows
from tests.sweeps.synthetic_sweep import LEARNING_RATES, read_untimed_tables, run_reference_sweep, run_sweep


@pytest.fixture(scope="module")
def reference_sweep(tmp_path_factory):
    result = run_reference_sweep(tmp_path_factory.mktemp("reference"))
    assert not any(variant["failed"] for variant in result.comparison["variants"])
    return result


def test_repeated_sweep_writes_identical_tables(reference_sweep, tmp_path):
    assert read_untimed_tables(run_reference_sweep(tmp_path).folder) == read_untimed_tables(reference_sweep.folder)


def test_fold_trials_match_standalone_run(reference_sweep, tmp_path):
    run = synthetic.train_run(tmp_path, synthetic.create_config(split__folds=3, seed=1))
    accuracies = [
        trial["accuracy"] for trial in reference_sweep.comparison["variants"][2]["trials"] if trial["seed"] == 1
    ]
    assert accuracies == [fold["accuracy"] for fold in run.metrics["test"]["per_fold"]]


def test_single_split_trial_matches_standalone_run(tmp_path):
    result = run_sweep(tmp_path / "sweep", synthetic.create_config(), vary=LEARNING_RATES, seeds=2)
    run = synthetic.train_run(tmp_path / "run", synthetic.create_config(seed=1))
    with np.load(result.folder / result.comparison["variants"][2]["trials"][1]["file"]) as arrays:
        actual = arrays["test_logits"].argmax(1).astype(str).tolist()
    assert actual == [row["predicted"] for row in read_split_rows(run.folder / "predictions.csv", "test")]


@pytest.mark.parametrize("shards", [("1/2", "2/2"), ("0/2", "1/2")])
def test_shards_partition_trials_and_last_shard_writes_tables(reference_sweep, tmp_path, fitted_configs, shards):
    result = run_reference_sweep(tmp_path, shard=shards[0])
    assert (result.comparison, result.remaining_count, len(fitted_configs)) == (None, 9, 9)
    run_reference_sweep(tmp_path, shard=shards[1])
    assert len(fitted_configs) == 18
    assert read_untimed_tables(tmp_path) == read_untimed_tables(reference_sweep.folder)


def test_best_variant_accuracy_uses_per_fold_selection(reference_sweep):
    variants, selection = reference_sweep.comparison["variants"], reference_sweep.comparison["winner"]
    candidates_by_fold = zip(*(variant["trials"] for variant in variants), strict=True)
    selected_trials = [max(trials, key=lambda trial: trial["validation_accuracy"]) for trials in candidates_by_fold]
    best_variant = max(variants, key=lambda variant: variant["validation_accuracy"])
    assert selection["name"] == best_variant["name"]
    assert selection["accuracy"] == pytest.approx(np.mean([trial["accuracy"] for trial in selected_trials]))
    assert selection["accuracy"] != pytest.approx(best_variant["accuracy"])


def test_dataset_is_loaded_once_per_image_size(tmp_path):
    with mock.patch.object(preparation, "load_dataset", wraps=preparation.load_dataset) as load_spy:
        run_sweep(tmp_path, synthetic.create_config(), vary=LEARNING_RATES | {"data.size": [8, 6]}, seeds=1)
    assert [call.args[0].data.size for call in load_spy.call_args_list] == [(8,), (6,)]


def test_variant_name_is_escaped_in_every_format(tmp_path):
    name = "=1+1 | <script>a_b & 5%\\"
    variants = {"baseline": {}, name: {"train.checkpoint_seconds": 9}}
    run_sweep(tmp_path, Experiment(synthetic.create_config(), variants=variants, seeds=2))
    html, markdown, latex, csv = (
        (tmp_path / filename).read_text("utf-8")
        for filename in ("report.html", "comparison.md", "comparison.tex", "comparison.csv")
    )
    assert "<script>" not in html
    assert "&lt;script&gt;a_b &amp; 5%" in html
    assert "have no effect" in html
    assert r"| =1+1 \| \<script\>a_b \& 5%\\ |" in markdown
    assert r"=1+1 \textbar{} \textless{}script\textgreater{}a\_b \& 5\%\textbackslash{} & " in latex
    assert "\n'=1+1" in csv
    assert name in ElementTree.parse(tmp_path / "figures" / "difference.svg").getroot().itertext()


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({}, {"shard": "3/2"}, "--shard takes"),
        ({}, {"shard": "0/0"}, "--shard takes"),
        ({}, {"seeds": 0}, "seeds must be at least 1"),
        ({}, {"seeds": 9999}, "the limit is 10,000"),
        ({"split__test": 0}, {}, "test images"),
        ({"split__validation": 0}, {"search": 2}, "validation images"),
    ],
)
def test_invalid_sweep_raises_before_writing(tmp_path, overrides, options, message):
    with pytest.raises(UserError, match=message):
        run_sweep(tmp_path, synthetic.create_config(**overrides), vary=LEARNING_RATES, **options)
    assert not list(tmp_path.iterdir())


def test_directory_rejects_different_base_config(reference_sweep):
    with pytest.raises(UserError, match=r"train\.epochs differs"):
        run_sweep(reference_sweep.folder, synthetic.create_config(split__folds=3, train__epochs=5), vary=LEARNING_RATES)


def test_sweep_resumes_after_sigterm_and_sigkill(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **synthetic.create_arrays())
    (tmp_path / "rates.py").write_text(
        f"import imgclf\ndef get_config():\n    return imgclf.Experiment(imgclf.default_config(), {synthetic.SETTINGS})"
    )
    arguments = ["sweep", "data.npz", "--config=rates.py", "--vary=optimizer.learning_rate=1e-6,0.01", "--seeds=20"]
    arguments += ["--config.train.epochs=30"]

    def count_finished_trials():
        return len(list(tmp_path.glob("runs/*/trials/" + "?" * 20 + ".npz")))

    for signal_number, expected_status in [(signal.SIGTERM, 143), (signal.SIGKILL, -9)]:
        target_count = count_finished_trials() + 2
        process = subprocess.Popen([sys.executable, "-m", "imgclf.main", *arguments])
        while count_finished_trials() < target_count and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal_number)
        assert process.wait() == expected_status
    assert 0 < count_finished_trials() < 40
    assert main(arguments) == main([*arguments, "--workdir=uninterrupted"]) == 0
    (resumed_directory,) = tmp_path.glob("runs/*")
    assert read_untimed_tables(resumed_directory) == read_untimed_tables(tmp_path / "uninterrupted")
    assert "Better than the baseline: “learning_rate=0.01”." in capsys.readouterr().out
