"""PyTorch baseline for training: repeats an imgclf run with in-memory data, batched augmentation and fused updates.

python training_torch.py RUN contiguous_format|channels_last [TRIAL_COUNT]
"""

import io
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import torch
from baseline_data import list_convolution_layers, read_config, read_splits
from torch import nn
from torch.nn import functional


def build_network(model_config: dict[str, Any], input_shape: tuple[int, ...], class_count: int) -> nn.Sequential:
    activation = {"relu": nn.ReLU, "tanh": nn.Tanh}[model_config["activation"]]
    network, channel_count = nn.Sequential(), input_shape[0]
    for layer in list_convolution_layers(model_config):
        same_padding = "same" if layer["stride"] == 1 else layer["kernel"] // 2
        padding, use_bias = same_padding if layer["padding"] == "same" else 0, not layer["batch_norm"]
        network.append(
            nn.Conv2d(channel_count, layer["filters"], layer["kernel"], layer["stride"], padding, bias=use_bias)
        )
        channel_count = layer["filters"]
        network.extend([nn.BatchNorm2d(channel_count)] if layer["batch_norm"] else [])
        # Max pooling commutes with a monotonic activation, and applying it first reduces the computation.
        network.extend([nn.MaxPool2d(2), activation()] if layer["pool"] == "max" else [activation()])
    feature_count = network.append(nn.Flatten())(torch.zeros(2, *input_shape)).shape[1]
    for width in model_config["dense"]:
        network.extend([nn.Linear(feature_count, width), activation()])
        network.extend([nn.Dropout(model_config["dropout"])] if model_config["dropout"] else [])
        feature_count = width
    network.append(nn.Linear(feature_count, class_count))
    for name, weights in network.named_parameters():
        if model_config["initializer"] == "normal":
            nn.init.normal_(weights, std=0.05)
        elif weights.ndim > 1:
            nn.init.xavier_uniform_(weights)
        elif name.endswith("bias"):
            nn.init.zeros_(weights)
    return network


def augment_images(images: torch.Tensor, settings: dict[str, Any]) -> torch.Tensor:
    angle, shear_angle, shift_x, shift_y, scale_x, scale_y, flip_x, flip_y = torch.empty(8, len(images)).uniform_(-1, 1)
    angle, shear_angle = angle * math.radians(settings["rotation"]), shear_angle * math.radians(settings["shear"])
    shift_x, shift_y = 2 * settings["shift"] * shift_x, 2 * settings["shift"] * shift_y
    scale_x = (1 + scale_x * settings["zoom"]) * (flip_x.sign() if settings["flip_horizontal"] else 1)
    scale_y = (1 + scale_y * settings["zoom"]) * (flip_y.sign() if settings["flip_vertical"] else 1)
    x_coefficients = torch.stack([scale_x * angle.cos(), -scale_y * (angle + shear_angle).sin(), shift_x], dim=1)
    y_coefficients = torch.stack([scale_x * angle.sin(), scale_y * (angle + shear_angle).cos(), shift_y], dim=1)
    matrices = torch.stack([x_coefficients, y_coefficients], dim=1)
    grid = functional.affine_grid(matrices, images.shape, align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def train_network(
    config: dict[str, Any], splits: dict[str, Any], class_count: int, memory_format: torch.memory_format
) -> dict[str, float]:
    images, labels = splits["train"]
    network = build_network(config["model"], images.shape[1:], class_count).to(memory_format=memory_format)
    learning_rate = config["optimizer"]["learning_rate"]
    if config["optimizer"]["name"] == "sgd":
        optimizer = torch.optim.SGD(network.parameters(), learning_rate, config["optimizer"]["momentum"], fused=True)
    else:
        optimizer = torch.optim.Adam(network.parameters(), learning_rate, eps=1e-7, fused=True)
    use_augmentation = any(value for name, value in config["augment"].items() if name != "fill")

    def compute_accuracy(split_name: str) -> float:
        x, y = splits[split_name]
        with torch.inference_mode():
            predictions = [network.eval()(batch.to(memory_format=memory_format)).argmax(1) for batch in x.split(64)]
        return float((torch.cat(predictions) == y).double().mean())

    start_time = time.perf_counter()
    for _ in range(config["train"]["epochs"]):
        network.train()
        for indices in torch.randperm(len(images)).split(config["train"]["batch_size"]):
            x = augment_images(images[indices], config["augment"]) if use_augmentation else images[indices]
            functional.cross_entropy(network(x.to(memory_format=memory_format)), labels[indices]).backward()
            optimizer.step()
            optimizer.zero_grad()
        if "validation" in splits:
            compute_accuracy("validation")
    task_seconds = time.perf_counter() - start_time
    torch.save(network.state_dict(), io.BytesIO())
    parameter_count = sum(weights.numel() for weights in network.parameters())
    return {"parameter_count": parameter_count, "task_seconds": task_seconds, "accuracy": compute_accuracy("test")}


def main(run_directory: Path, format_name: str, trial_count: str = "1") -> None:
    config, (arrays, class_count) = read_config(run_directory), read_splits(run_directory)
    torch.manual_seed(config["seed"])
    splits = {name: (torch.tensor(x).movedim(3, 1) / 255, torch.tensor(y)) for name, (x, y) in arrays.items()}
    results = [train_network(config, splits, class_count, getattr(torch, format_name)) for _ in range(int(trial_count))]
    print(json.dumps(results[0] | {"task_seconds": sum(result["task_seconds"] for result in results)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
