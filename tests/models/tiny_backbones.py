"""Tiny backbones with random weights, with the tensor names and layouts of the published files."""

import numpy as np
from safetensors.numpy import save_file

from imgclf.models.backbones.hub import BACKBONES, HubModel
from imgclf.models.backbones.resnet import ResNet
from imgclf.models.backbones.vit import ViT

TINY_BACKBONES = {
    "dinov2_small": ViT(width=16, block_count=2, head_count=2, patch_size=4, grid_size=4),
    "resnet18": ResNet((1, 1), bottleneck=False, width=8),
    "resnet50": ResNet((1, 1), bottleneck=True, width=4),
}
NORM_TENSORS = ("weight", "bias", "running_mean", "running_var")


def install_tiny_backbone(monkeypatch, directory, name, seed=0):
    """Registers a tiny backbone as `name`, and returns its weights and the config overrides that select them."""
    monkeypatch.setitem(BACKBONES, name, HubModel(f"tiny/{name}", "main", TINY_BACKBONES[name]))
    rng, weights = np.random.default_rng(seed), {}
    shapes = _get_vit_shapes() if name == "dinov2_small" else _get_resnet_shapes(name == "resnet50")
    for key, shape in shapes.items():
        is_scale = len(shape) == 1 and key.endswith(("weight", "var", "lambda1"))
        std = np.prod(shape[1:]) ** -0.5 if len(shape) in (2, 4) else 0.2
        weights[key] = (rng.uniform(0.5, 1.5, shape) if is_scale else rng.normal(0, std, shape)).astype(np.float32)
    directory.mkdir(exist_ok=True)
    save_file(weights, directory / "model.safetensors")
    return weights, {"model.name": name, "model.weights": str(directory), "data.size": 16}


def _get_vit_shapes():
    shapes = {"embeddings.cls_token": (1, 1, 16), "embeddings.position_embeddings": (1, 17, 16)}
    layers = {"embeddings.patch_embeddings.projection": (16, 3, 4, 4), "layernorm": (16,)}
    for block in ("encoder.layer.0", "encoder.layer.1"):
        shapes |= {f"{block}.layer_scale{layer_number}.lambda1": (16,) for layer_number in (1, 2)}
        layers |= {f"{block}.norm1": (16,), f"{block}.norm2": (16,)}
        layers |= {f"{block}.mlp.fc1": (64, 16), f"{block}.mlp.fc2": (16, 64)}
        for projection in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{block}.attention.{projection}"] = (16, 16)
    for layer, shape in layers.items():
        shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[:1]}
    return shapes


def _get_resnet_shapes(is_bottleneck):
    basic_layers = {"conv1": (8, 3, 7), "layer1.0.conv1": (8, 8, 3), "layer1.0.conv2": (8, 8, 3)}
    basic_layers |= {"layer2.0.conv1": (16, 8, 3), "layer2.0.conv2": (16, 16, 3), "layer2.0.downsample.0": (16, 8, 1)}
    bottleneck_layers = {"conv1": (4, 3, 7), "layer1.0.downsample.0": (16, 4, 1), "layer2.0.downsample.0": (32, 16, 1)}
    bottleneck_layers |= {"layer1.0.conv1": (4, 4, 1), "layer1.0.conv2": (4, 4, 3), "layer1.0.conv3": (16, 4, 1)}
    bottleneck_layers |= {"layer2.0.conv1": (8, 16, 1), "layer2.0.conv2": (8, 8, 3), "layer2.0.conv3": (32, 8, 1)}
    shapes = {}
    for layer, (filter_count, channel_count, kernel_size) in (
        bottleneck_layers if is_bottleneck else basic_layers
    ).items():
        shapes[f"{layer}.weight"] = (filter_count, channel_count, kernel_size, kernel_size)
        shapes |= {f"{get_norm_name(layer)}.{tensor}": (filter_count,) for tensor in NORM_TENSORS}
    return shapes


def get_norm_name(conv_name):
    return conv_name.replace("conv", "bn").replace("downsample.0", "downsample.1")
