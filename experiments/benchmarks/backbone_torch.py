"""Pretrained backbones in PyTorch: the reference features, and the baseline for probes and fine-tuning."""

import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
from baseline_data import read_config, read_images, read_splits
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).reshape(2, 3, 1, 1)
BATCH_SIZE = 16
RESNET_CONFIGS = {
    "resnet18": {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]},
    "resnet50": {"layer_type": "bottleneck", "depths": [3, 4, 6, 3], "hidden_sizes": [256, 512, 1024, 2048]},
}


def load_backbone(name: str) -> torch.nn.Module:
    """Returns the transformers implementation of `name`, in evaluation mode so that batch norm is frozen."""
    if name not in RESNET_CONFIGS:
        return transformers.Dinov2Model.from_pretrained("facebook/dinov2-small").eval()
    model = transformers.ResNetModel(transformers.ResNetConfig(**RESNET_CONFIGS[name]))
    weights = load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors"))
    model.load_state_dict({_convert_key(key): value for key, value in weights.items() if not key.startswith("fc.")})
    return model.eval().to(memory_format=torch.channels_last)


def compute_batch_features(model: torch.nn.Module, images: np.ndarray) -> torch.Tensor:
    """Returns the pooled features of a batch of NHWC uint8 `images`."""
    output = model((torch.from_numpy(images).permute(0, 3, 1, 2) / 255 - MEAN) / STD)
    if isinstance(model, transformers.ResNetModel):
        return output.pooler_output.flatten(1)
    return torch.cat([output.last_hidden_state[:, 0], output.last_hidden_state[:, 1:].mean(1)], 1)


@torch.no_grad()
def extract_features(model: torch.nn.Module, images: np.ndarray) -> torch.Tensor:
    batches = (images[start : start + BATCH_SIZE] for start in range(0, len(images), BATCH_SIZE))
    return torch.cat([compute_batch_features(model, batch) for batch in batches])


def _convert_key(key: str) -> str:
    """Converts a timm ResNet parameter name to the transformers name."""
    layer_names = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
    key = re.sub(r"^(conv|bn)1", lambda match: f"embedder.embedder.{layer_names[match[1]]}", key)
    key = re.sub(r"^layer(\d)", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers", key)
    key = re.sub(r"(conv|bn)(\d)", lambda match: f"layer.{int(match[2]) - 1}.{layer_names[match[1]]}", key)
    return re.sub(r"downsample\.(\d)", lambda match: f"shortcut.{layer_names[match[1]]}", key)


def write_features(name: str, images_path: str, features_path: str) -> dict[str, float]:
    model, images = load_backbone(name), np.load(images_path)
    extract_features(model, images[:BATCH_SIZE])  # Warm-up.
    start_time = time.perf_counter()
    np.save(features_path, extract_features(model, images).numpy())
    return {"images_per_second": len(images) / (time.perf_counter() - start_time)}


def fit_probe(run_directory: str) -> dict[str, float]:
    """Fits logistic regression to DINOv2 features, with its published preprocessing, on the run's split or folds."""
    images, columns = read_images(Path(run_directory), _crop_center)
    features = extract_features(load_backbone("dinov2_small"), images).numpy()
    labels, folds = columns["label"], columns["fold"]
    is_correct = []
    for test_mask in [folds == fold for fold in sorted(set(folds) - {""})] or [columns["split"] == "test"]:
        head = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        head.fit(features[~test_mask], labels[~test_mask])
        is_correct += list(head.predict(features[test_mask]) == labels[test_mask])
    return {"accuracy": float(np.mean(is_correct))}


def fine_tune_backbone(run_directory: str) -> dict[str, float]:
    """Fine-tunes the whole backbone with the run's schedule, from a randomly initialized head instead of a probe."""
    config, (splits, class_count) = read_config(Path(run_directory)), read_splits(Path(run_directory))
    model, (images, labels), settings = load_backbone(config["model"]["name"]), splits["train"], config["train"]
    head = torch.nn.Linear(extract_features(model, images[:1]).shape[1], class_count)
    head_learning_rate = config["optimizer"]["learning_rate"]
    learning_rates = [head_learning_rate * config["finetune"]["backbone_rate"], head_learning_rate]
    optimizer = torch.optim.AdamW([{"params": module.parameters()} for module in (model, head)], fused=True)
    permutations = (torch.randperm(len(images)) for _ in range(settings["epochs"]))
    batches = [indices.numpy() for permutation in permutations for indices in permutation.split(settings["batch_size"])]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rates, len(batches))
    for indices in batches:
        logits = head(compute_batch_features(model, images[indices]))
        torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels[indices])).backward()
        torch.nn.utils.clip_grad_norm_([*model.parameters(), *head.parameters()], config["optimizer"]["clip_norm"])
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    images, labels = splits["test"]
    return {"accuracy": float(np.mean(head(extract_features(model, images)).argmax(1).numpy() == labels))}


def _crop_center(image: Image.Image) -> np.ndarray:
    width, height = (round(length * 256 / min(image.size)) for length in image.size)
    left, top = (width - 224) // 2, (height - 224) // 2
    resized_image = image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC)
    return np.asarray(resized_image.crop((left, top, left + 224, top + 224)))


COMMANDS: dict[str, Callable[..., dict[str, float]]] = {
    "features": write_features,
    "probe": fit_probe,
    "fine_tune": fine_tune_backbone,
}

if __name__ == "__main__":
    start_time = time.perf_counter()
    print(json.dumps(COMMANDS[sys.argv[1]](*sys.argv[2:]) | {"task_seconds": time.perf_counter() - start_time}))
