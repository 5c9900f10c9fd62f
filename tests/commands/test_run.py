import shutil

import numpy as np
import pytest
from PIL import Image

import imgclf
from imgclf.main import main
from imgclf.runs.tables import read_table
from tests import color_images, synthetic
from tests.models.custom_modules import ConvolutionalModule
from tests.run_tables import parse_probabilities, read_stored_predictions


def test_predict_matches_stored_predictions_for_every_input_type(color_run, color_directory):
    relative_paths, expected = read_stored_predictions(color_run)
    paths = [color_directory / path for path in relative_paths]
    arrays = np.array([Image.open(path) for path in paths])
    for images in (paths, map(str, paths), [Image.open(path) for path in paths], arrays):
        np.testing.assert_allclose(color_run.predict(images), expected, atol=1e-6)
    for image in (paths[-1], Image.open(paths[-1]), arrays[-1]):
        np.testing.assert_allclose(color_run.predict(image), expected[-1:], atol=1e-6)
    with pytest.raises(imgclf.UserError, match=r"missing\.png cannot be read"):
        color_run.predict([paths[0], "missing.png"])


def test_predict_command_continues_after_unreadable_inputs(color_run, color_directory, tmp_path):
    (tmp_path / "corrupt.png").write_bytes(b"not an image")
    (tmp_path / "empty").mkdir()
    inputs = [tmp_path / "corrupt.png", color_directory, tmp_path / "missing.jpg", tmp_path / "empty"]
    assert main(["predict", str(color_run.folder), *map(str, inputs), f"--output={tmp_path / 'output.csv'}"]) == 1
    rows, classes = list(read_table(tmp_path / "output.csv")), color_run.classes
    assert list(rows[0]) == ["path", "predicted", "confidence", *(f"p_{name}" for name in classes), "error"]
    assert [bool(row["error"]) for row in rows] == [True, *[False] * 36, True, True]
    rows_by_path = {row["path"]: row for row in rows}
    relative_paths, expected = read_stored_predictions(color_run)
    actual = parse_probabilities([rows_by_path[str(color_directory / path)] for path in relative_paths], classes)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_custom_module_run_reloads_and_exports(tmp_path):
    run = synthetic.train_run(tmp_path / "run", synthetic.create_config(model__module=ConvolutionalModule))
    with pytest.raises(imgclf.UserError, match="module, ConvolutionalModule"):
        imgclf.load_run(run.folder)
    reloaded_run = imgclf.load_run(run.folder, ConvolutionalModule)
    paths, expected = read_stored_predictions(run)
    indices = [int(path.rpartition("#")[2]) for path in paths]
    np.testing.assert_allclose(reloaded_run.predict(synthetic.create_arrays()["images"][indices]), expected, atol=1e-6)
    assert (reloaded_run.export(tmp_path / "model") / "model.stablehlo").stat().st_size


def test_corrupt_result_file_is_named_in_error(color_run, tmp_path):
    run = imgclf.load_run(shutil.copytree(color_run.folder, tmp_path / "copy"))
    (run.folder / "metrics.json").write_text("{")
    (run.folder / "files.csv").write_text("path;group;split\na.png;1;train\n")
    with pytest.raises(imgclf.UserError, match=r"metrics\.json is missing or corrupt"):
        _ = run.metrics
    (run.folder / "metrics.json").unlink()
    data_directory = color_images.write_dataset(tmp_path / "new", images_per_class=2, seed=1)
    with pytest.raises(imgclf.UserError, match=r"files\.csv is missing or corrupt"):
        run.evaluate(data_directory, {"data.group_pattern": r"-(\d)"}, workdir=tmp_path / "output", verbose=False)
