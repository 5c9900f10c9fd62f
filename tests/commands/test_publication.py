"""The methods, tables and figures of each kind of run."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image

import imgclf
from imgclf.main import main
from imgclf.reporting.table_formats import format_latex_table
from imgclf.reporting.terminal import format_result_summary
from imgclf.runs.results import read_json
from imgclf.runs.tables import read_table
from tests.models.tiny_backbones import install_tiny_backbone

SITES = ("*a* | <b>", "=1+1 & 5%")


def write_patient_dataset(directory, seed):
    """Writes 20 patients with 2 images each. The images of malignant patients are larger."""
    rng, rows = np.random.default_rng(seed), ["file,patient,label,site,remark"]
    directory.mkdir()
    for index in range(40):
        patient_id, side_length = index // 2, 16 + 8 * (index // 2 % 2)
        Image.fromarray(rng.integers(0, 256, (side_length, side_length), np.uint8)).save(directory / f"{index}.png")
        label = ("benign", "malignant")[patient_id % 2]
        rows.append(f"{index}.png,P{seed}{patient_id},{label},{SITES[patient_id // 10]},none")
    (directory / "labels.csv").write_text("\n".join([*rows, "missing.png,P999,benign,,none"]))
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def probe_settings(tmp_path_factory):
    root_directory = tmp_path_factory.mktemp("publication")
    with pytest.MonkeyPatch.context() as patch:
        yield install_tiny_backbone(patch, root_directory / "weights", "dinov2_small")[1] | {
            "data.path": write_patient_dataset(root_directory / "study", seed=1)
        }


@pytest.fixture(scope="module")
def probe_run(probe_settings, tmp_path_factory):
    return imgclf.train(None, probe_settings, workdir=tmp_path_factory.mktemp("probe"), verbose=False)


def test_probe_outputs_state_penalty_and_omit_gradient_training(probe_run):
    penalty = float(list(read_table(probe_run.folder / "history.csv"))[-1]["penalty"])
    report, methods = ((probe_run.folder / name).read_text() for name in ("report.html", "methods.md"))
    for text in (report, methods, format_result_summary(probe_run.metrics, probe_run.folder)):
        assert "linear probe" in text and "ridge" in text
        assert re.search(f"penalty (of )?{penalty:.3g}", text)
        assert not re.search(r"\b(epochs?|adamw?|augmentation)\b", text, re.IGNORECASE)
    assert "adam" not in (probe_run.folder / "config.json").read_text()
    assert not (probe_run.folder / "figures" / "loss.svg").exists()


def test_methods_state_design_and_cite_every_reference(probe_run):
    text, references = (probe_run.folder / "methods.md").read_text().split("## References")
    for phrase in ("40 images from 20 groups", "excludes 1 input (1 unreadable", "stratified 5-fold", "DeLong"):
        assert phrase in text
    assert re.findall(r"\[(\d+)\]", text) == re.findall(r"^(\d+)\. ", references, re.MULTILINE)
    assert "Oquab" in references and "Guo" not in references and "Kingma" not in references


def test_tables_match_metrics_and_escape_names(probe_run):
    tables, expected = probe_run.folder / "tables", probe_run.metrics["test"]["group_level"]["positive"]
    row = next(
        row for row in read_table(tables / "results.csv") if (row["level"], row["metric"]) == ("group", "roc_auc")
    )
    actual = [float(row[key]) for key in ("value", "low", "high")]
    assert actual == pytest.approx([expected["roc_auc"], *expected["roc_auc_ci"]])
    assert {row["subgroup"] for row in read_table(tables / "subgroups.csv")} == set(SITES)
    assert ",'=1+1" in (tables / "subgroups.csv").read_text()
    assert r"site: =1+1 \& 5\% &" in (tables / "subgroups.tex").read_text()
    assert r"| site: \*a\* \| \<b\> |" in (probe_run.folder / "methods.md").read_text()


def test_latex_table_escapes_control_characters():
    assert r"a\textbackslash{}nb" in format_latex_table([["name"], ["a\nb"]], "")


def test_shortcut_warning_precedes_result(probe_run):
    assert format_result_summary(probe_run.metrics, probe_run.folder).startswith("Warning: Possible shortcut")
    report = (probe_run.folder / "report.html").read_text()
    assert report.index("from the image size alone") < report.index("Cross-validated accuracy")


def test_subgroup_column_is_not_listed_as_unused(probe_run):
    layout = read_json(probe_run.folder / "details" / "data.json")["layout"]
    assert {"Subgroup columns: site", "Unused columns: remark"} <= set(layout)


def test_evaluation_methods_describe_model_without_folds(probe_run, tmp_path):
    directory = probe_run.evaluate(
        write_patient_dataset(tmp_path / "external", seed=2), workdir=tmp_path / "out", verbose=False
    )
    methods = (directory / "methods.md").read_text()
    assert "applied unchanged" in methods and "linear probe" in methods and "each fold" not in methods


def test_gradient_training_methods_state_optimizer_and_split(color_run):
    methods = (color_run.folder / "methods.md").read_text()
    assert re.search(r"trained from scratch\. .* by Adam \[1\] for 3 epochs", methods)
    assert f"The test set of {color_run.metrics['test']['n']} images was sampled" in methods


def test_figures_command_writes_pdf_and_300_dpi_png(probe_run, tmp_path):
    directory = shutil.copytree(probe_run.folder, tmp_path / "run")
    assert not list(directory.glob("figures/*.p*"))
    for path in directory.glob("figures/[!r]*.svg"):
        path.unlink()
    assert main(["figures", str(directory)]) == 0
    assert (directory / "figures" / "roc.pdf").read_bytes().startswith(b"%PDF")
    with Image.open(directory / "figures" / "roc.png") as image:
        assert image.info["dpi"] == pytest.approx((300, 300), abs=0.01)
        assert image.width > 1200 and image.convert("RGBA").getpixel((0, 0)) == (255, 255, 255, 255)
    (directory / "figures" / "roc.svg").write_text("<svg")
    with pytest.raises(imgclf.UserError, match=r"roc\.svg is missing or corrupt"):
        imgclf.export_figures(directory)
