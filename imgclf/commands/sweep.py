"""`sweep`: trains every variant of an experiment on the same splits and seeds, and compares them."""

import dataclasses
import hashlib
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from imgclf.commands.preparation import (
    MemoryData,
    detect_data_traits,
    load_catalog,
    resolve_dataset_settings,
    resolve_image_size,
    scan_data,
)
from imgclf.commands.train import precompute_features
from imgclf.config import ConfigSource, load_config
from imgclf.data.dataset import Dataset, SplitPlan
from imgclf.data.images.resizing import Geometry
from imgclf.data.sources.catalog import Catalog
from imgclf.data.splits.planning import plan_splits
from imgclf.errors import UserError
from imgclf.estimators.registry import create_estimator
from imgclf.formatting import format_count
from imgclf.hashing import compute_digest
from imgclf.reporting.comparison import write_comparison
from imgclf.reporting.progress import show_progress
from imgclf.reporting.terminal import format_data_summary
from imgclf.runs.description import create_description, read_stored_settings, serialize_config
from imgclf.runs.directory import RUNS_DIRECTORY, lock_run_directory
from imgclf.runs.identity import get_compact_identity, get_stable_name
from imgclf.runs.results import write_json
from imgclf.runtime.execution import configure_cpu_devices, list_devices
from imgclf.runtime.signals import defer_signals
from imgclf.scoring.positive_class import resolve_positive_class
from imgclf.sweeps.comparison import VariantTrials, compare_variants
from imgclf.sweeps.experiment import MAX_TRIALS, Experiment, Variant, load_experiment
from imgclf.sweeps.scheduler import run_trials
from imgclf.sweeps.trials import Trial


@dataclass(frozen=True)
class Sweep:
    folder: Path
    comparison: dict[str, Any] | None  # The contents of comparison.json; None while trials remain.
    remaining_count: int  # The unfinished trials of other shards.


def sweep(
    config: Experiment | ConfigSource = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    one_at_a_time: bool = False,
    search: int | None = None,
    seeds: int | None = None,
    metric: str | None = None,
    shard: str | None = None,
    images: Any = None,
    labels: Any = None,
    groups: Any = None,
    splits: Any = None,
    workdir: str | os.PathLike[str] | None = None,
    verbose: bool = True,
) -> Sweep:
    """Runs the trials that the directory does not contain yet, and compares the variants.

    `config` is an Experiment, a file that defines one, or a config. `overrides`, `vary`, `one_at_a_time`, `search`,
    `seeds` and `metric` extend it, as Experiment describes. `shard` is "I/N". The data is given as to `train`.
    """
    configure_cpu_devices()
    shard_index, shard_count = _parse_shard(shard)
    options = {"search": search, "seeds": seeds, "metric": metric, "one_at_a_time": one_at_a_time or None}
    options = {name: value for name, value in options.items() if value is not None}
    experiment = load_experiment(config).merge_options(overrides or {}, vary or {}, **options)
    base_config, metric = experiment.load_base_config(), experiment.get_metric()
    requested_variants = experiment.expand_variants(base_config)
    catalog = scan_data(requested_variants[0].config, MemoryData(images, labels, groups, splits))
    prepared_variants = _prepare_variants(requested_variants, catalog, verbose)
    baseline_config, dataset = prepared_variants[0][0].config, prepared_variants[0][1]
    positive_class = resolve_positive_class(dataset.classes, baseline_config.data.positive_class)
    split_plans = _plan_seed_splits(experiment, baseline_config, dataset, len(prepared_variants))
    first_plan = split_plans[baseline_config.seed]

    # The directory's identity depends on the base config and the data, not on the variants or seeds.
    description = create_description("sweep", experiment.base, base_config, base_config.model.module and "your own")
    description |= {
        "name": Path(config).stem if isinstance(config, str | os.PathLike) else description["name"],
        "command": _format_command(config, overrides or {}, vary or {}, options, has_arrays=images is not None),
        "devices": [device.device_kind for device in list_devices()],
        "data_fingerprint": dataset.fingerprint,
    }
    directory = Path(workdir) if workdir else RUNS_DIRECTORY / get_stable_name(description)
    data_traits = detect_data_traits(baseline_config, catalog, dataset)
    experiment.check_settings(requested_variants, data_traits, read_stored_settings(directory))
    variants = [_create_trials(*variant_data, split_plans, directory / "trials") for variant_data in prepared_variants]
    trials = list({trial.path: trial for variant in variants for trial in variant.trials}.values())
    with lock_run_directory(directory, description):
        (directory / "trials").mkdir(exist_ok=True)
        for trial in trials:
            _migrate_trial(trial)
    pending_trials = [trial for trial in trials[shard_index::shard_count] if trial.is_pending()]
    if verbose:
        print(format_data_summary(dataset, first_plan), file=sys.stderr)
        sweep_dimensions = (
            f"{format_count(len(variants), 'variant')} × {format_count(len(variants[0].trials), 'trial')}"
        )
        print(
            f"Sweeping {sweep_dimensions} in {directory}: {len(pending_trials):,} to run.", file=sys.stderr, flush=True
        )
    with defer_signals() as interrupt:
        # The shared features are computed first, so that they do not count towards the first trial's time.
        for trial in {(trial.config.model.name, id(trial.dataset.pixels)): trial for trial in pending_trials}.values():
            precompute_features(trial.create_estimator(), trial.dataset, first_plan.final, interrupt, verbose)
        with show_progress("Sweeping", "trial", enabled=verbose and bool(pending_trials)) as update_progress:
            run_trials(pending_trials, interrupt, update_progress, keep_going=True)

    if remaining_count := sum(not trial.is_finished() and not trial.load_failure() for trial in trials):
        return Sweep(directory, None, remaining_count)
    comparison = compare_variants(variants, first_plan, metric, positive_class)
    with lock_run_directory(directory, description):
        write_json(directory / "comparison.json", comparison)
        write_comparison(directory)
    return Sweep(directory, comparison, 0)


def _parse_shard(shard: str | None) -> tuple[int, int]:
    """Returns the zero-based shard index and the shard count of `shard`. "0/N" is equivalent to "N/N"."""
    match = re.fullmatch(r"(\d{1,9})/0*([1-9]\d{0,8})", "1/1" if shard is None else str(shard))
    if not match or int(match[1]) > int(match[2]):
        raise UserError(f"--shard takes I/N, with I from 1 to N or from 0 to N-1, as in --shard=2/8; not {shard}.")
    return (int(match[1]) - 1) % int(match[2]), int(match[2])


def _prepare_variants(variants: Sequence[Variant], catalog: Catalog, verbose: bool) -> list[tuple[Variant, Dataset]]:
    """Returns each variant with its resolved config and its dataset, which is loaded once per geometry."""
    datasets: dict[Geometry, Dataset] = {}
    prepared_variants: list[tuple[Variant, Dataset]] = []
    for variant in variants:
        config = resolve_image_size(variant.config, catalog)
        if (geometry := Geometry.from_config(config)) not in datasets:
            datasets[geometry] = load_catalog(config, catalog, verbose)
        config, dataset = resolve_dataset_settings(config, datasets[geometry])
        if prepared_variants and dataset.fingerprint != prepared_variants[0][1].fingerprint:
            raise UserError(
                f"Variant {variant.name} has different images or duplicates from {variants[0].name}, so they cannot be "
                "paired. Use the same data.size and data.color in both variants."
            )
        prepared_variants.append((dataclasses.replace(variant, config=config), dataset))
    return prepared_variants


def _plan_seed_splits(
    experiment: Experiment, config: ConfigDict, dataset: Dataset, variant_count: int
) -> dict[int, SplitPlan]:
    """Returns the split plan of each seed. All variants share them."""
    plan = plan_splits(dataset, config)
    seeds, partitions = experiment.list_seeds(config.seed, bool(plan.folds)), plan.folds or [plan.final]
    if (trial_count := variant_count * len(seeds) * len(partitions)) > MAX_TRIALS:
        raise UserError(
            f"The sweep has {trial_count:,} trials, and the limit is {MAX_TRIALS:,}. Use fewer variants or seeds."
        )
    if not len(partitions[0].test):
        raise UserError("A sweep requires test images, but the test set is empty. Set split.test or split.folds.")
    if experiment.search and not all(len(partition.validation) for partition in partitions):
        raise UserError(
            "--search requires validation images, but the validation set is empty. Increase split.validation."
        )
    plans = {config.seed: plan} | {
        seed: plan_splits(dataset, load_config(config, {"seed": seed})) for seed in seeds[1:]
    }
    test_labels = [dataset.labels[seed_plan.final.test] for seed_plan in plans.values() if not seed_plan.folds]
    if experiment.get_metric() == "roc_auc" and any(len(set(labels)) < 2 for labels in test_labels):
        raise UserError("metric=roc_auc requires 2 classes in the test set. Increase split.test, or set split.folds.")
    return plans


def _create_trials(
    variant: Variant, dataset: Dataset, split_plans: Mapping[int, SplitPlan], directory: Path
) -> VariantTrials:
    """Names each trial by the digest of all inputs that determine its result."""
    try:
        estimator = create_estimator(variant.config, len(dataset.classes))
        for plan in split_plans.values():
            estimator.validate_config(plan)
    except UserError as error:
        raise UserError(f"Variant {variant.name}: {error}") from None
    module = variant.config.model.module and estimator.network.training_fingerprint
    suffix = f"-{estimator.network.inference_fingerprint}" if module else ""
    weights_fingerprint, trials = estimator.get_weights_fingerprint(), []
    for seed, plan in split_plans.items():
        config = load_config(variant.config, {"seed": seed})
        description = {
            "kind": "sweep",
            "config": serialize_config(config, module),
            "data_fingerprint": dataset.fingerprint,
        }
        identity = get_compact_identity(description)
        for fold, partition in enumerate(plan.folds, 1) if plan.folds else [(0, plan.final)]:
            index_digests = [hashlib.sha256(indices.tobytes()).hexdigest() for indices in vars(partition).values()]
            name = compute_digest([identity, weights_fingerprint, fold, index_digests]) + suffix
            trials.append(Trial(config, dataset, partition, fold, directory / name))
    return VariantTrials(variant, estimator, trials)


def _migrate_trial(trial: Trial) -> None:
    """Renames the files of a custom module's trial that were stored without the inference fingerprint."""
    digest, separator, _ = trial.path.name.partition("-")
    for suffix in ("", ".npz", ".failed.json") if separator else ():
        if (path := trial.path.with_name(digest + suffix)).exists() and not Path(f"{trial.path}{suffix}").exists():
            path.rename(f"{trial.path}{suffix}")


def _format_command(source: Any, overrides: Mapping, vary: Mapping, options: Mapping, has_arrays: bool) -> str:
    are_scalars = all(isinstance(value, str | int | float) for value in (*overrides.values(), *vary.values()))
    if has_arrays or not are_scalars or isinstance(source, Experiment | ConfigDict):
        return "# Run from Python, by imgclf.sweep(). The variants and settings are on this page."
    arguments = ["imgclf", "sweep", *([f"--config={os.fspath(source)}"] if source else [])]
    arguments += [f"--config.{key}={value}" for key, value in overrides.items()]
    arguments += [f"--vary={key}={values}" for key, values in vary.items()]
    arguments += ["--one-at-a-time" if value is True else f"--{name}={value}" for name, value in options.items()]
    return shlex.join(arguments)
