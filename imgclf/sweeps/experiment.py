"""The definition of a sweep: a base config, its variants, and the number of seeds."""

import collections
import functools
import itertools
import math
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from ml_collections import ConfigDict

from imgclf.applicability import DataTraits, list_user_settings, reject_unused_settings
from imgclf.config import ConfigSource, flatten_config, get_source_or_default, load_config, run_config_file
from imgclf.errors import UserError
from imgclf.settings import COMPARISON_METRICS, SETTINGS, Setting, get_setting

MAX_TRIALS = 10_000
_MAX_VARIANTS = MAX_TRIALS // 2
_SINGLE_SPLIT_SEED_COUNT = 5
# The other `data.` settings change the samples or their labels, which would invalidate a paired comparison.
_VARIABLE_DATA_SETTINGS = ("data.size", "data.color", "data.resize", "data.standardize", "data.feed", "data.hint")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[(]*[\])])")
_RANGE_PATTERN = re.compile(r"([0-9.eE+-]+?)\.\.([0-9.eE+-]+)")
_COUNT_SETTING = Setting(int, 1, "", minimum=1, upper_bound=MAX_TRIALS + 1)
_METRIC_SETTING = Setting(str, "accuracy", "", COMPARISON_METRICS)


@dataclass(frozen=True)
class Variant:
    name: str
    config: ConfigDict
    changes: dict[str, str]  # The settings that differ from the base config, in command-line syntax.
    override_keys: tuple[str, ...] = ()  # The settings that the definition of this variant assigns.


@dataclass(frozen=True)
class Experiment:
    """Variants of the config `base`, all with the overrides `settings`. The first variant is the baseline.

    `variants` maps names to overrides or to other configs; these precede the variants generated from `vary`.
    `vary` maps dotted keys to lists of values, or to strings in --vary syntax. It generates a full grid; or, with
    `one_at_a_time`, the base and each single change; or the base and `search` random samples, for which a value may
    be a range such as "1e-4..1e-2".
    """

    base: ConfigSource = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    vary: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    one_at_a_time: bool = False
    search: int | None = None
    variants: Mapping[str, Mapping[str, Any] | ConfigSource] = field(default_factory=dict)
    seeds: int | None = None  # None: 1 in cross-validation, otherwise 5.
    folds: int | None = None  # Shorthand for the setting split.folds.
    metric: str = "accuracy"  # The metric of the paired tests and of the selection on validation images.

    def __post_init__(self) -> None:
        if not all(isinstance(value, Mapping) for value in (self.settings, self.vary, self.variants)):
            raise UserError("settings, vary and variants must be dictionaries, as in vary={'model.dropout': [0, 0.5]}.")

    def merge_options(self, settings: Mapping[str, Any], vary: Mapping[str, Sequence[Any]], **fields: Any) -> Self:
        """Returns a copy with `settings` and `vary` merged in, and `fields` replaced."""
        return replace(self, settings={**self.settings, **settings}, vary={**self.vary, **vary}, **fields)

    def load_base_config(self) -> ConfigDict:
        return self._load_config(get_source_or_default(self.base))

    def get_metric(self) -> str:
        return _METRIC_SETTING.parse_value("metric", "roc_auc" if str(self.metric).lower() == "auc" else self.metric)

    def list_seeds(self, first_seed: int, is_cross_validated: bool) -> range:
        default_count = 1 if is_cross_validated else _SINGLE_SPLIT_SEED_COUNT
        seed_count = _COUNT_SETTING.parse_value("seeds", default_count if self.seeds is None else self.seeds)
        return range(first_seed, first_seed + seed_count)

    def expand_variants(self, base: ConfigDict) -> list[Variant]:
        """Returns the validated variants of `base`, the result of `load_base_config`. Skips generated duplicates."""
        variants = [self._create_variant(str(name), source, base) for name, source in self.variants.items()]
        seen_values = {tuple(flatten_config(variant.config).values()) for variant in variants}
        name_counts = collections.Counter(variant.name for variant in variants)
        for overrides in self._generate_overrides():
            if len(variants) > _MAX_VARIANTS:
                raise UserError(f"The sweep exceeds {_MAX_VARIANTS:,} variants; reduce --vary or --search.")
            labels = [f"{self._abbreviate_key(key)}={_format_value(key, value)}" for key, value in overrides.items()]
            name = " ".join(labels) or "base"
            suffix = f" ({name_counts[name] + 1})" if name_counts[name] else ""
            variant = self._create_variant(name + suffix, overrides, base)
            if (values := tuple(flatten_config(variant.config).values())) not in seen_values:
                seen_values.add(values)
                name_counts[name] += 1
                variants.append(variant)
        if not variants:
            raise UserError(
                "The sweep has no variants. Add --vary=KEY=A,B, as in --vary=model.activation=relu,tanh, "
                "or set --config to an experiment file."
            )
        return variants

    def check_settings(
        self, variants: Sequence[Variant], data_traits: DataTraits, stored_values: Mapping[str, Any]
    ) -> None:
        """Rejects a setting that has no effect in any of the variants for which the user set it."""
        shared_keys = list_user_settings(get_source_or_default(self.base), self.settings, data_traits)
        reject_unused_settings(shared_keys, [variant.config for variant in variants], data_traits, stored_values)
        for key in dict.fromkeys(key for variant in variants for key in variant.override_keys):
            configs = [variant.config for variant in variants if key in variant.override_keys]
            reject_unused_settings([key], configs, data_traits)

    def _load_config(self, source: ConfigSource) -> ConfigDict:
        return load_config(source, ({} if self.folds is None else {"split.folds": self.folds}) | dict(self.settings))

    def _generate_overrides(self) -> Iterator[dict[str, Any]]:
        if self.search is not None and self.one_at_a_time:
            raise UserError("--search and --one-at-a-time are mutually exclusive; remove either.")
        if not self.vary:
            return
        choices = {key: _parse_choices(key, values, self.search is not None) for key, values in self.vary.items()}
        if self.search is not None:
            yield {}
            for sample_index in range(_COUNT_SETTING.parse_value("search", self.search)):
                yield {key: _sample_value(key, values, sample_index) for key, values in choices.items()}
        elif self.one_at_a_time:
            yield {}
            yield from ({key: value} for key, values in choices.items() for value in values)
        elif (grid_size := math.prod(map(len, choices.values()))) > _MAX_VARIANTS:
            raise UserError(f"The grid of {grid_size:,} variants exceeds {_MAX_VARIANTS:,}; reduce it or use --search.")
        else:
            yield from (dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values()))

    def _create_variant(self, name: str, source: Mapping[str, Any] | ConfigSource, base: ConfigDict) -> Variant:
        try:
            config = load_config(base, source) if isinstance(source, Mapping) else self._load_config(source)
        except UserError as error:
            raise UserError(f"Variant {name}: {error}") from None
        for key in (key for key in ("scoring.threshold", "scoring.subgroups") if config[key]):
            raise UserError(f"A sweep does not apply {key}; clear it with --config.{key}=, and set it in `train`.")
        changes = {key: _format_value(key, config[key]) for key in flatten_config(base) if config[key] != base[key]}
        for key in changes:
            if key == "seed":
                raise UserError(f"Variant {name} changes seed, which must be equal in all variants; use --seeds=N.")
            if key.startswith(("split.", "data.")) and key not in _VARIABLE_DATA_SETTINGS:
                raise UserError(
                    f"Variant {name} changes {key}, but a paired comparison requires the same images and splits; "
                    f"set {key} for the whole sweep instead."
                )
        return Variant(name, config, changes, tuple(source) if isinstance(source, Mapping) else ())

    def _abbreviate_key(self, key: str) -> str:
        leaf_name = key.rpartition(".")[2]
        if leaf_name == "name":
            return key.partition(".")[0]
        return leaf_name if sum(varied_key.endswith(f".{leaf_name}") for varied_key in self.vary) == 1 else key


def load_experiment(source: Experiment | ConfigSource) -> Experiment:
    """Returns the experiment that `source` is or defines. A config becomes the base of one without variants."""
    if isinstance(source, str | os.PathLike) and Path(source).is_file():
        definition = run_config_file(Path(source))
        return definition if isinstance(definition, Experiment) else Experiment(source)
    return source if isinstance(source, Experiment) else Experiment(source)


@dataclass(frozen=True)
class _Range:
    low: float
    high: float


def _parse_choices(key: str, values: Any, allow_ranges: bool) -> list[Any]:
    """Returns the validated values and `_Range` objects in `values`: an iterable, a scalar or a --vary string."""
    setting, choices = get_setting(key), []
    if isinstance(values, str):
        values = [item.strip() for item in _COMMA_OUTSIDE_BRACKETS.split(values) if item.strip()]
    for value in values if hasattr(values, "__iter__") else [values]:
        match = setting.value_type in (int, float) and isinstance(value, str) and _RANGE_PATTERN.fullmatch(value)
        if not match:
            choices.append(setting.parse_value(key, value))
        elif allow_ranges:
            bounds = np.ravel([setting.parse_value(key, bound) for bound in match.groups()])
            choices.append(_Range(*sorted(bounds.tolist())))
        else:
            raise UserError(f"{key}={value} is a range, which requires --search=N; add that, or list the values.")
    if not choices:
        raise UserError(f"--vary has no values for {key}; list them, as in --vary={key}=A,B.")
    return choices


def _sample_value(key: str, choices: Sequence[Any], sample_index: int) -> Any:
    """Samples from `choices`, seeded by `key` and `sample_index` so that a search is a prefix of any longer search."""
    rng = np.random.default_rng([sample_index, zlib.crc32(key.encode())])
    choice = choices[int(rng.integers(len(choices)))]
    if not isinstance(choice, _Range):
        return choice
    setting, low, high, quantile = SETTINGS[key], choice.low, choice.high, rng.random()
    value = low * (high / low) ** quantile if low else high * quantile
    rounded_value = round(value) if setting.value_type is int else np.clip(float(f"{value:.2g}"), low, high)
    return setting.parse_value(key, rounded_value)


def _format_value(key: str, value: Any) -> str:
    if isinstance(value, functools.partial):
        arguments = [*map(repr, value.args), *(f"{name}={argument!r}" for name, argument in value.keywords.items())]
        return f"{_format_value(key, value.func)}({', '.join(arguments)})"
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    return SETTINGS[key].format_value(value) or "[]"
