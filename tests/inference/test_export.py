import json
import subprocess
import sys

import numpy as np
import pytest

import imgclf
from tests.run_tables import read_stored_predictions

LOADER_SCRIPTS = {
    "stablehlo": """
import jax
model = jax.export.deserialize(bytearray(open("model/model.stablehlo", "rb").read()))
probabilities = model.call(images, *np.load("model/weights.npz").values())
""",
    "savedmodel": """
import tensorflow as tf
outputs = tf.saved_model.load("model").signatures["serving_default"](images=tf.constant(images))
probabilities = outputs["probabilities"]
expected_names = [classes[class_index] for class_index in np.argmax(probabilities, 1)]
assert [name.decode() for name in outputs["predicted"].numpy()] == expected_names
""",
}
# A None entry in sys.modules makes that import fail.
SCRIPT_TEMPLATE = """
import json, sys, numpy as np
sys.modules.update(imgclf=None, flax=None)
images, classes = np.load("images.npy"), json.load(open("model/model.json"))["classes"]
{}
np.save("probabilities.npy", probabilities)
"""


@pytest.mark.parametrize("format", LOADER_SCRIPTS)
def test_export_reproduces_probabilities_without_imgclf(color_run, color_directory, tmp_path, format):
    color_run.export(tmp_path / "model", format)
    paths, expected = read_stored_predictions(color_run)
    images = list(color_run.classifier.preprocessing.read_images([color_directory / path for path in paths]))
    np.save(tmp_path / "images.npy", np.array(images, np.float32))
    subprocess.run([sys.executable, "-c", SCRIPT_TEMPLATE.format(LOADER_SCRIPTS[format])], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "probabilities.npy"), expected, atol=1e-5)
    assert json.loads((tmp_path / "model" / "model.json").read_text())["classes"] == list(color_run.classes)
    with pytest.raises(imgclf.UserError, match="already exists"):
        color_run.export(tmp_path / "model", format)


def test_export_is_discarded_when_round_trip_differs(color_run, tmp_path, monkeypatch):
    save_arrays = np.savez
    monkeypatch.setattr(np, "savez", lambda file, *weights: save_arrays(file, *(1.1 * weight for weight in weights)))
    with pytest.raises(imgclf.UserError, match="differ from the run's"):
        color_run.export(tmp_path / "model")
    assert not list(tmp_path.iterdir())
