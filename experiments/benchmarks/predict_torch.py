"""PyTorch baseline for prediction on PNG files. It uses a run's architecture with random weights, at equal cost.

python predict_torch.py RUN IMAGE_DIRECTORY
"""

import csv
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from baseline_data import preprocess_image, read_config
from PIL import Image
from training_torch import build_network


def main(run_directory: Path, image_directory: Path) -> None:
    start_time = time.perf_counter()
    config, paths = read_config(run_directory), sorted(image_directory.rglob("*.png"))
    with ThreadPoolExecutor(2) as pool:
        images = np.stack(list(pool.map(lambda path: preprocess_image(Image.open(path), config["data"]), paths)))
    x = torch.from_numpy(images).movedim(3, 1) / 255
    class_count = len(json.loads((run_directory / "metrics.json").read_bytes())["classes"])
    network = build_network(config["model"], x.shape[1:], class_count).to(memory_format=torch.channels_last).eval()
    with torch.inference_mode():
        probabilities = torch.cat([network(batch).softmax(1) for batch in x.split(64)]).tolist()
    task_seconds = time.perf_counter() - start_time
    csv.writer(sys.stdout).writerows([path, *row] for path, row in zip(paths, probabilities, strict=True))
    print(json.dumps({"task_seconds": task_seconds}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
