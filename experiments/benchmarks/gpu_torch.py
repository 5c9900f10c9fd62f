"""PyTorch baselines on one GPU. Each step is replayed as a CUDA graph, and validation is not timed."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from training_torch import augment_images, build_network

torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high")


def measure_graph_seconds(function: Callable[[], Any], call_count: int) -> float:
    """Returns the time of one call of `function`, captured as a CUDA graph."""
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            function()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    graph.replay()
    torch.cuda.synchronize()
    start_time = time.perf_counter()
    for _ in range(call_count):
        graph.replay()
    torch.cuda.synchronize()
    return (time.perf_counter() - start_time) / call_count


def measure_recipe_step(config: dict[str, Any], shape: tuple[int, ...], class_count: int) -> float:
    """Returns the seconds per training step on images of NCHW `shape`, in the faster memory format."""
    settings, is_augmented = (
        config["optimizer"],
        any(value for name, value in config["augment"].items() if name != "fill"),
    )

    def measure_format(memory_format: torch.memory_format) -> float:
        images, labels = torch.rand(shape), torch.randint(class_count, shape[:1])
        network = build_network(config["model"], shape[1:], class_count).to(memory_format=memory_format)
        if settings["name"] == "sgd":
            optimizer = torch.optim.SGD(
                network.parameters(), settings["learning_rate"], settings["momentum"], fused=True
            )
        else:
            optimizer = torch.optim.Adam(network.parameters(), settings["learning_rate"], fused=True, capturable=True)

        def apply_step() -> None:
            indices = torch.randint(len(labels), (config["train"]["batch_size"],))
            x = augment_images(images[indices], config["augment"]) if is_augmented else images[indices]
            optimizer.zero_grad()
            functional.cross_entropy(network(x.contiguous(memory_format=memory_format)), labels[indices]).backward()
            optimizer.step()

        return measure_graph_seconds(apply_step, 1000)

    with torch.device("cuda"):
        return min(map(measure_format, (torch.contiguous_format, torch.channels_last)))


def measure_backbone_rates(inference_batch_size: int, training_batch_size: int) -> tuple[float, float]:
    """Returns the images per second of timm's DINOv2-small at 224 pixels in bfloat16: features, and fine-tuning."""
    import timm

    model = timm.create_model("vit_small_patch14_dinov2", img_size=224, num_classes=2).cuda()
    images, labels = (
        torch.rand(inference_batch_size, 3, 224, 224).cuda(),
        torch.randint(2, (training_batch_size,)).cuda(),
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True, capturable=True)
    apply_model = torch.autocast("cuda", torch.bfloat16, cache_enabled=False)(model.forward)

    def apply_step() -> None:
        optimizer.zero_grad()
        functional.cross_entropy(apply_model(images[:training_batch_size]).float(), labels).backward()
        optimizer.step()

    with torch.no_grad():
        inference_rate = inference_batch_size / measure_graph_seconds(lambda: apply_model(images), 20)
    return inference_rate, training_batch_size / measure_graph_seconds(apply_step, 40)
