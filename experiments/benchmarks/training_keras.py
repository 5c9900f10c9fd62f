"""Keras baseline for training an MLP: repeats an imgclf run with `fit` on in-memory arrays. PyTorch is faster on CNNs.

python training_keras.py RUN
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import keras
from baseline_data import read_config, read_splits


def main(run_directory: Path) -> None:
    config, (arrays, class_count) = read_config(run_directory), read_splits(run_directory)
    keras.utils.set_random_seed(config["seed"])
    splits = {name: (x.reshape(len(x), -1).astype("float32") / 255, y) for name, (x, y) in arrays.items()}
    model_config = config["model"]
    network = keras.Sequential([keras.Input(splits["train"][0].shape[1:])])
    for width in model_config["dense"]:
        network.add(keras.layers.Dense(width, model_config["activation"]))
        if model_config["dropout"]:
            network.add(keras.layers.Dropout(model_config["dropout"]))
    network.add(keras.layers.Dense(class_count, "softmax"))
    optimizer_name, learning_rate = config["optimizer"]["name"], config["optimizer"]["learning_rate"]
    optimizer = keras.optimizers.get({"class_name": optimizer_name, "config": {"learning_rate": learning_rate}})
    network.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])

    start_time = time.perf_counter()
    batch_size, epoch_count = config["train"]["batch_size"], config["train"]["epochs"]
    network.fit(*splits["train"], batch_size, epoch_count, verbose=0, validation_data=splits.get("validation"))
    task_seconds = time.perf_counter() - start_time
    with tempfile.TemporaryDirectory() as temporary_directory:
        network.save_weights(Path(temporary_directory) / "trained.weights.h5")
    accuracy = network.evaluate(*splits["test"], verbose=0)[1]
    print(json.dumps({"parameter_count": network.count_params(), "task_seconds": task_seconds, "accuracy": accuracy}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
