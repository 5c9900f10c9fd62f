"""Keras baseline for loading: one pass over `image_dataset_from_directory`.

python loading_keras.py DIRECTORY IMAGE_SIZE
"""

import json
import sys
import time

import keras

if __name__ == "__main__":
    start_time = time.perf_counter()
    batches = keras.utils.image_dataset_from_directory(sys.argv[1], image_size=(int(sys.argv[2]),) * 2, shuffle=False)
    image_count = sum(len(labels) for _, labels in batches)
    print(json.dumps({"task_seconds": time.perf_counter() - start_time, "image_count": image_count}))
