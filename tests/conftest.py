import shutil
from pathlib import Path

import pytest

import imgclf
from imgclf.runtime.execution import configure_cpu_devices
from tests import color_images

configure_cpu_devices()  # Must precede JAX's initialization, as in the command line.


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    """Sets IMGCLF_CACHE to a temporary directory, for the tests and their subprocesses."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IMGCLF_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    """The directory of real datasets, which is outside the repository."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the real datasets are not in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def color_directory(tmp_path_factory):
    return color_images.write_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def color_run(tmp_path_factory, color_directory):
    """A run on a copy of `color_directory`. After training, the copy is deleted and the run directory is renamed."""
    root = tmp_path_factory.mktemp("run")
    overrides = color_images.SETTINGS | {"data.path": shutil.copytree(color_directory, root / "data")}
    with pytest.MonkeyPatch.context() as patch:
        # The validation split is too small to fit a temperature other than 1.
        patch.setattr("imgclf.tasks.multiclass.fit_temperature", lambda *_: 1.7)
        imgclf.train(imgclf.default_config(), overrides, workdir=root / "original", verbose=False)
    shutil.rmtree(root / "data")
    run = imgclf.load_run((root / "original").rename(root / "renamed"))
    assert run.classifier.temperature == 1.7
    return run
