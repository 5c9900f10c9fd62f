import itertools
import json
from xml.etree import ElementTree

import pytest

import imgclf
from imgclf.main import main
from tests import synthetic


def test_bench_measures_and_saves_every_case_on_synthetic_data(tmp_path, capsys):
    options = ["--config=planes_cars", "--batch-sizes=4,8", "--precisions=float32,bfloat16", "--seconds=0.01"]
    assert main(["bench", *options, f"--output={tmp_path}/speed.json", f"--trace={tmp_path}/trace"]) == 0
    results = json.loads((tmp_path / "speed.json").read_text())
    cases = [(row["precision"], row["batch_size"]) for row in results["training"]]
    assert cases == list(itertools.product(["float32", "bfloat16"], [4, 8]))
    assert (results["data"]["synthetic"], results["parameters"]) == (True, 635_522)
    assert "synthetic images of 28×28×3" in capsys.readouterr().out
    assert "--batch-sizes=4,8 --precisions=float32,bfloat16" in results["command"]
    chart_text = " ".join("".join(ElementTree.parse(tmp_path / "speed.svg").getroot().itertext()).split())
    assert "bfloat16, 1 device" in chart_text
    assert results["processor"]["name"].split()[0] in chart_text
    assert len(list(tmp_path.glob("trace/*/**/*.xplane.pb"))) == 4


def test_bench_uses_data_path_when_set(color_directory):
    overrides = {"data.path": str(color_directory), "data.feed": "tfdata"}
    results = imgclf.bench(synthetic.create_config(), overrides, batch_sizes=[8, 1000], seconds=0.01, verbose=False)
    assert not results["data"]["synthetic"]
    cases = [(row["feed"], row["batch_size"]) for row in results["training"]]
    assert cases == [("tfdata", 8), ("tfdata", results["data"]["training_images"])]


@pytest.mark.parametrize(
    ("option", "message"),
    [("--devices=64", "--devices includes 64"), ("--precisions=half", "--precisions"), ("--output=a.csv", ".json")],
)
def test_invalid_option_is_named_in_error(option, message, capsys):
    assert main(["bench", "--config=olivetti", option]) == 2
    assert message in capsys.readouterr().err
