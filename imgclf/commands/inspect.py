"""`inspect`: reports the contents and problems of a dataset."""

import dataclasses
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from imgclf.applicability import list_user_settings, reject_unused_settings
from imgclf.commands.preparation import detect_data_traits, mark_used_columns, prepare_run, scan_data
from imgclf.config import ConfigSource, default_config, get_source_or_default, load_config
from imgclf.data.dataset import Partition, SplitPlan
from imgclf.data.preprocessing import fit_preprocessing
from imgclf.data.splits.planning import plan_splits
from imgclf.errors import UserError
from imgclf.formatting import join_lines
from imgclf.reporting.report import write_inspection
from imgclf.runs.description import create_description
from imgclf.runs.details import PREVIEW_IMAGE_COUNT, PREVIEW_VARIANT_COUNT, select_spaced_indices, write_details
from imgclf.runs.directory import lock_run_directory
from imgclf.runs.results import write_files
from imgclf.scoring.shortcuts import detect_shortcuts
from imgclf.scoring.subgroups import select_subgroup_columns


def inspect(
    config: ConfigSource = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    workdir: str | os.PathLike[str] | None = None,
    verbose: bool = True,
) -> Path:
    """Writes files.csv and report.html for the config's data, and returns their directory."""
    source = get_source_or_default(config)
    requested_config = load_config(source, overrides)
    catalog = scan_data(requested_config)
    resolved_config, dataset = prepare_run(requested_config, catalog, verbose, strict=False)
    data_traits = detect_data_traits(resolved_config, catalog, dataset)
    # The augmentation preview does not depend on the model, so only the settings for reading data are checked.
    data_keys = [key for key in list_user_settings(source, overrides, data_traits) if key.startswith("data.")]
    reject_unused_settings(data_keys, [requested_config], data_traits)
    dataset = mark_used_columns(dataset, catalog, select_subgroup_columns(dataset, resolved_config.scoring.subgroups))
    try:
        split_plan = plan_splits(dataset, resolved_config)
    except UserError as error:  # An inspection reports the errors that would stop `train`.
        split_plan = SplitPlan(Partition(np.arange(len(dataset.paths)), np.arange(0), np.arange(0)))
        dataset = dataclasses.replace(dataset, notes=(f"Training would stop: {error}", *dataset.notes))
    description = create_description("inspect", config, resolved_config)
    description |= {"data_fingerprint": dataset.fingerprint, "notes": [*dataset.notes, *split_plan.notes]}
    description["shortcuts"] = detect_shortcuts(dataset)
    with lock_run_directory(workdir, description) as directory:
        if verbose and dataset.layout:
            print(join_lines(*dataset.layout), file=sys.stderr, flush=True)
        training_indices, preview = split_plan.final.train, None
        compute_intensities = fit_preprocessing(resolved_config, dataset, training_indices).compute_intensities
        if resolved_config.augment != default_config().augment:
            preview_indices = training_indices[select_spaced_indices(len(training_indices), PREVIEW_IMAGE_COUNT)]
            preview = _create_augmentation_preview(
                resolved_config, compute_intensities(dataset.pixels[preview_indices])
            )
        write_files(directory, dataset, split_plan)
        write_details(directory, dataset, split_plan, compute_intensities, augmentation=preview)
        write_inspection(directory)
    return directory


def _create_augmentation_preview(config: ConfigDict, originals: np.ndarray) -> np.ndarray:
    """Returns intensities of shape (images, variants, height, width, channels), with the original as variant 0."""
    import jax  # `inspect` needs JAX only for this.

    from imgclf.runtime.compilation import call_program
    from imgclf.training.augmentation import Augmentation

    def augment_images(seed: int, augmentation: Augmentation, images: jax.Array) -> jax.Array:
        return augmentation(jax.random.key(seed), images / 255) * 255

    repeated_images = originals.astype(np.float32).repeat(PREVIEW_VARIANT_COUNT - 1, axis=0)
    variants = call_program(augment_images, config.seed, Augmentation.from_config(config), repeated_images)
    return np.concatenate(
        [originals[:, None], np.reshape(variants, (len(originals), -1, *originals.shape[1:]))], axis=1
    )
