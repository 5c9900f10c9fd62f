"""Image classification in JAX: data loading, training, evaluation and reporting."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from imgclf.commands.bench import bench as bench
    from imgclf.commands.compare import compare as compare
    from imgclf.commands.figures import export_figures as export_figures
    from imgclf.commands.inspect import inspect as inspect
    from imgclf.commands.run import Run as Run
    from imgclf.commands.run import load_run as load_run
    from imgclf.commands.sweep import sweep as sweep
    from imgclf.commands.train import train as train
    from imgclf.config import default_config as default_config
    from imgclf.config import load_config as load_config
    from imgclf.errors import UserError as UserError
    from imgclf.sweeps.experiment import Experiment as Experiment

__version__ = "0.2.0"

# Imported on first use, so that `imgclf --help` does not import JAX.
_MODULES = {
    "default_config": "config",
    "load_config": "config",
    "UserError": "errors",
    "Experiment": "sweeps.experiment",
    "bench": "commands.bench",
    "compare": "commands.compare",
    "export_figures": "commands.figures",
    "inspect": "commands.inspect",
    "Run": "commands.run",
    "load_run": "commands.run",
    "sweep": "commands.sweep",
    "train": "commands.train",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'imgclf' has no attribute {name!r}")
    return getattr(importlib.import_module(f"imgclf.{_MODULES[name]}"), name)
