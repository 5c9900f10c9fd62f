"""Creates synthetic datasets, predictions and run directories without training a model."""

import numpy as np

from imgclf.data.dataset import Dataset, Partition, SkippedInput, SplitPlan
from imgclf.runs.details import write_details
from imgclf.runs.results import write_files, write_history, write_json, write_predictions
from imgclf.scoring.calibration import compute_softmax
from imgclf.scoring.intervals import compute_independent_units
from imgclf.scoring.metrics import compute_metrics
from imgclf.scoring.predictions import Predictions

# Class names that require escaping or truncation in HTML, SVG, CSV or terminal output.
UNSAFE_NAMES = (
    "<script>document.title='injected'</script>",
    '"><img src=x onerror=alert(1)>',
    "=HYPERLINK(A1), {{ 7 * 7 }} & </svg>",
    "bell\x07\x1b[2J\nnext\u202e\udce9",
    "W" * 300,
    "猫と犬のとても長いクラスの名前です",
)


def create_dataset(classes=("cat", "dog"), sample_count=120, shape=(12, 10, 3), has_groups=False, skipped_count=0):
    indices = np.arange(sample_count)
    labels = indices % len(classes)
    paths = tuple(f"{classes[label]}/{index}.png" for index, label in enumerate(labels))
    near_duplicates = [
        {"first": paths[0], "second": path, "kind": "near", "labels": classes[:2]}
        for path in ("skipped.png", *paths[1:30])
    ]
    skipped_paths = [f"{classes[0]}/corrupt{index}.png" for index in range(skipped_count)]
    return Dataset(
        classes=tuple(classes),
        paths=paths,
        labels=labels,
        groups=np.array([f"{classes[-1]}{index // 7}" for index in indices]) if has_groups else None,
        predefined_splits=np.full(sample_count, ""),
        pixels=np.random.default_rng(0).integers(256, size=(sample_count, *shape), dtype=np.uint8),
        thumbnails=np.zeros((sample_count, 1)),
        cluster_ids=indices // (7 if has_groups else 1),
        sequence_ids=np.full(sample_count, -1),
        skipped=tuple(SkippedInput(path, classes[0], "", "not an image") for path in skipped_paths),
        notes=(f"A note about {classes[0]}.",),
        statistics={
            "sizes": {"10×12": sample_count},
            "modes": {"RGB": sample_count},
            "formats": {"PNG": sample_count - 1, "JPEG": 1},
            "multi_page": {},
            "copies": near_duplicates,
        },
        fingerprint="0123abcd",
    )


def create_plan(sample_count=120, fold_count=0):
    """Returns a 60/20/20 split. If `fold_count` is positive, the first 80% of samples are divided into folds."""
    train, validation, test = np.split(np.arange(sample_count), [3 * sample_count // 5, 4 * sample_count // 5])
    if not fold_count:
        return SplitPlan(Partition(train, validation, test))
    pooled_indices, empty_indices = np.append(train, validation), np.arange(0)
    folds = tuple(
        Partition(np.setdiff1d(pooled_indices, fold), empty_indices, fold)
        for fold in np.array_split(pooled_indices, fold_count)
    )
    return SplitPlan(Partition(pooled_indices, empty_indices, test), folds)


def create_predictions(dataset, plan, logit_margin=2.0):
    """Returns predictions from standard normal logits, with `logit_margin` added to the logit of each label."""
    split_names = {"train": "train", "validation": "validation", "test": "holdout" if plan.folds else "test"}
    subsets = [("test", fold_number, fold.test) for fold_number, fold in enumerate(plan.folds, 1)]
    subsets += [(name, 0, getattr(plan.final, split)) for split, name in split_names.items()]
    splits, folds, subset_indices = zip(*subsets, strict=True)
    indices, subset_sizes = np.concatenate(subset_indices), list(map(len, subset_indices))
    logits = np.random.default_rng(1).standard_normal((len(indices), len(dataset.classes)), np.float32)
    logits[np.arange(len(indices)), dataset.labels[indices]] += logit_margin
    return Predictions(
        dataset.classes,
        tuple(dataset.paths[index] for index in indices),
        np.repeat(splits, subset_sizes),
        dataset.labels[indices],
        compute_softmax(logits, 0.3),
        np.repeat(folds, subset_sizes) if plan.folds else None,
        None if dataset.groups is None else dataset.groups[indices],
        compute_independent_units(dataset)[indices],
    )


def create_metrics(predictions):
    classes = predictions.classes
    metadata = {"parameters": 1234, "classes": classes, "positive_class": classes[0], "temperature": 1.3}
    metadata |= {"epochs": {"run": 8, "kept": 6}, "notes": [f"A note about {classes[0]}."]}
    return metadata | compute_metrics(predictions)


def write_inspection_files(run_directory, dataset, plan, **detail_options):
    name = dataset.classes[0]
    config = {"seed": 0, "data": {"path": name, "classes": dataset.classes}, "split": {"seed": None}}
    run = {"name": name, "config": config, "command": f"imgclf train {name}", "notes": dataset.notes}
    run |= {"versions": {"jax": "1.0"}, "devices": ["cpu"], "git_commit": None, "data_fingerprint": dataset.fingerprint}
    run_directory.mkdir(exist_ok=True)
    write_json(run_directory / "config.json", run)
    write_files(run_directory, dataset, plan)
    preview = dataset.pixels[:6].reshape(2, 3, *dataset.pixels.shape[1:])
    write_details(run_directory, dataset, plan, lambda pixels: pixels, augmentation=preview, **detail_options)


def write_run_files(run_directory, dataset, plan):
    predictions = create_predictions(dataset, plan)
    write_inspection_files(
        run_directory,
        dataset,
        plan,
        predictions=predictions,
        compute_saliency=lambda indices: np.ones((len(indices), 4, 4)) * np.eye(4),
        model_summary=[{"layer": "dense", "shape": (len(dataset.classes),), "parameters": 1234}],
    )
    write_json(run_directory / "metrics.json", create_metrics(predictions))
    write_predictions(run_directory, predictions)
    history = []
    for fold in range(len(plan.folds), -1, -1):
        for epoch in range(1, 9):
            row = {"epoch": epoch, "loss": (2 + fold / 5) / epoch, "accuracy": 1 - 0.6 / epoch}
            if fold or not plan.folds:
                row |= {"validation_loss": row["loss"] + 0.2, "validation_accuracy": row["accuracy"] - 0.05}
            history.append(row | {"learning_rate": 0.001, "seconds": 0.1} | ({"fold": fold} if plan.folds else {}))
    write_history(run_directory, history)
