"""Locates published weights on the Hugging Face Hub or in a directory, and converts them to Linen variables."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
from ml_collections import ConfigDict

from imgclf.errors import UserError
from imgclf.formatting import format_list
from imgclf.models.backbones.backbone import HEAD_LAYER, Backbone
from imgclf.models.backbones.resnet import ResNet
from imgclf.models.backbones.vit import ViT
from imgclf.models.network import Network, Variables

_IGNORED_TENSORS = re.compile(r"^fc\.|\.mask_token$|\.num_batches_tracked$")  # They do not affect features.
_FILENAME = "model.safetensors"
_PUBLISHED_LEAF_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


class HubModel(NamedTuple):
    repository: str
    revision: str
    backbone: Backbone


BACKBONES = {
    "dinov2_small": HubModel(
        "facebook/dinov2-small",
        "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        ViT(width=384, block_count=12, head_count=6, patch_size=14, grid_size=37),
    ),
    "resnet18": HubModel(
        "timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf", ResNet((2, 2, 2, 2), bottleneck=False)
    ),
    "resnet50": HubModel(
        "timm/resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef", ResNet((3, 4, 6, 3), bottleneck=True)
    ),
}


@dataclass(frozen=True)
class WeightsFile:
    hub_model: HubModel
    path: Path
    file_signature: tuple[int, ...]  # Size, mtime and ctime, so that equal instances have equal weights.

    @classmethod
    def from_config(cls, config: ConfigDict) -> "WeightsFile":
        """Returns the file in the directory `model.weights`, or downloads it if that setting is empty."""
        hub_model, directory = BACKBONES[config.model.name], config.model.weights
        repository, revision = hub_model.repository, hub_model.revision
        path = Path(directory).expanduser() / _FILENAME if directory else _download_weights(repository, revision)
        if not path.is_file():
            raise UserError(f"{path} does not exist. Set model.weights to a directory with {repository}'s {_FILENAME}.")
        file_status = path.stat()
        return cls(hub_model, path.resolve(), (file_status.st_size, file_status.st_mtime_ns, file_status.st_ctime_ns))


@functools.cache
def _download_weights(repository: str, revision: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, _FILENAME, revision=revision))
    except Exception as error:  # The Hub client and its two transports have no common exception class.
        if isinstance(error, OSError) and error.filename:
            raise UserError(
                f"The weights of {repository} cannot be stored at {error.filename} ({error.strerror}). "
                "Set HF_HOME to a writable directory."
            ) from error
        raise UserError(
            f"The weights of {repository} could not be downloaded from huggingface.co "
            f"({type(error).__name__}). Check the connection and retry, or copy its {_FILENAME} to a directory and add "
            "--config.model.weights=DIRECTORY, or train without pretrained weights: --config=scratch."
        ) from error


@functools.lru_cache(maxsize=2)
def load_weights(weights_file: WeightsFile, network: Network) -> Variables:
    """Returns the variables of `network` without the head. The arrays are cached, so copy them before donating."""
    shapes = {name: dict(collection) for name, collection in network.variable_shapes.items()}
    shapes["params"].pop(HEAD_LAYER, None)

    def read_tensor(path: tuple[Any, ...], expected: jax.ShapeDtypeStruct) -> np.ndarray:
        _, stage, layer, *leaf_names = (entry.key for entry in path)
        layer_name = weights_file.hub_model.backbone.get_published_name(stage, layer)
        name = ".".join([layer_name, *(_PUBLISHED_LEAF_NAMES.get(leaf, leaf) for leaf in leaf_names)])
        tensor = reader.get_tensor(name)
        unused_names.remove(name)
        if leaf_names == ["kernel"]:  # From (out, in, ...) to (..., in, out).
            tensor = tensor.transpose(*range(2, tensor.ndim), 1, 0)
        if tensor.shape != expected.shape:
            raise ValueError(f"{name} has shape {tensor.shape}, expected {expected.shape}")
        if not np.isfinite(tensor).all():
            raise ValueError(f"{name} contains non-finite values")
        return np.ascontiguousarray(tensor, np.float32)

    try:
        with safetensors.safe_open(weights_file.path, "np") as reader:
            unused_names = set(reader.keys())
            variables = jax.tree.map_with_path(read_tensor, shapes)
        if extra_names := sorted(name for name in unused_names if not _IGNORED_TENSORS.search(name)):
            raise ValueError(f"it has the extra tensors {format_list(extra_names, 2)}")
        return jax.device_put(variables)
    except (safetensors.SafetensorError, ValueError, TypeError) as error:
        raise UserError(
            f"{weights_file.path} does not contain the weights of {weights_file.hub_model.repository} ({error}). "
            "Replace the file, or check model.name and model.weights."
        ) from error
