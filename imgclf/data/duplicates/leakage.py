"""Computes the clusters and exclusions that prevent data leakage between splits."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl

from imgclf.data.duplicates.augmented_matching import find_augmented_copies
from imgclf.data.duplicates.clusters import assign_clusters, find_components
from imgclf.data.duplicates.copy_names import match_copy_names
from imgclf.data.duplicates.matching import (
    MAX_DUPLICATE_DISTANCE,
    ImageLoader,
    Match,
    find_identical_images,
    find_matches,
)
from imgclf.data.duplicates.sequences import assign_series_ids, detect_sequences
from imgclf.data.duplicates.signatures import compute_distances
from imgclf.data.duplicates.thumbnails import unpack_thumbnails
from imgclf.data.sources.catalog import Entry
from imgclf.formatting import format_count, format_list

MAX_REPORTED_PAIRS = 200
_RELATIONS = {"duplicate": "a duplicate", "shifted": "a shifted or cropped duplicate", "augmented": "an augmented copy"}
_SPLIT_NAMES = ("training", "validation", "test")
_SPLIT_INDICES = {name: index for index, name in enumerate(_SPLIT_NAMES)}


class LeakageReport(NamedTuple):
    """The result of `detect_leakage`. Indices refer to all of its entries, including the excluded ones."""

    exclusions: dict[int, str]  # Sample index -> reason, which names the matching file.
    cluster_ids: np.ndarray
    sequence_ids: np.ndarray
    reported_pairs: list[dict[str, Any]]  # In descending order of priority.
    notes: list[str]


def detect_leakage(
    entries: Sequence[Entry],
    classes: Sequence[str],
    thumbnails: np.ndarray,
    load_image: ImageLoader,
    exclude: bool = True,
) -> LeakageReport:
    """Finds the duplicates, groups and video sequences among `entries`, which are in natural order of their paths.

    Unless `exclude`, predefined splits are ignored, and the report contains only cluster and sequence ids.
    """
    class_indices = {name: index for index, name in enumerate(classes)}
    labels = np.array([class_indices[entry.label] for entry in entries])
    splits = np.array([_SPLIT_INDICES.get(entry.split, 0) if exclude else 0 for entry in entries])
    paths, unpacked_thumbnails = [entry.path for entry in entries], unpack_thumbnails(thumbnails)
    thumbnails = unpacked_thumbnails.coarse
    original_indices = find_identical_images(thumbnails, load_image)
    series_ids = assign_series_ids(paths, labels)
    is_original = original_indices == np.arange(len(entries))
    sequence_ids, video_ids = detect_sequences(series_ids, labels, thumbnails, is_original)

    # Identical images are represented by the one with the highest split index, since the others would leak into it.
    order = np.argsort(-splits, kind="stable")
    unique_originals, first_indices = np.unique(original_indices[order], return_index=True)
    representatives = order[first_indices][np.searchsorted(unique_originals, original_indices)].tolist()
    identical_matches = [
        Match(first, second, "duplicate") for second, first in enumerate(representatives) if first != second
    ]
    unique_indices = sorted(set(representatives))
    columns = (column[unique_indices] for column in (splits, labels, series_ids, video_ids))
    matches = find_matches(thumbnails[unique_indices], lambda index: load_image(unique_indices[index]), *columns)
    similar_matches = [Match(unique_indices[first], unique_indices[second], kind) for first, second, kind in matches]
    # The products are small, and BLAS threads make them up to 15 times slower when other processes use the cores.
    with threadpoolctl.threadpool_limits(1, "blas"):
        augmented_matches = find_augmented_copies(
            unpacked_thumbnails, np.array(unique_indices), splits, labels, video_ids, load_image
        )
    similar_matches = _merge_matches(similar_matches, augmented_matches)
    content_ids = find_components(len(entries), _stack_pairs(identical_matches + similar_matches))
    name_pairs, name_matches = match_copy_names(paths, labels, splits, content_ids)
    name_matches = [
        Match(representatives[first], representatives[second], kind) for first, second, kind in name_matches
    ]
    similar_matches = _merge_matches(similar_matches, [match for match in name_matches if match.first != match.second])

    groups = np.array([entry.group for entry in entries])
    hard_pairs, soft_pairs = _collect_constraints(groups, splits, thumbnails, identical_matches, similar_matches)
    cluster_ids, has_divided_component = assign_clusters(labels, np.vstack([hard_pairs, name_pairs]), soft_pairs)
    if not exclude:
        return LeakageReport({}, cluster_ids, sequence_ids, [], [])

    conflicts, leaks = _find_exclusions(entries, splits, representatives, similar_matches)
    exclusions = dict(sorted((leaks | conflicts).items()))
    notes = [
        f"Excluded {format_count(len(reasons), 'image')} {cause}. "
        f"For example, {entries[min(reasons)].path} is {reasons[min(reasons)]}."
        for reasons, cause in (
            (conflicts, "with conflicting labels"),
            (leaks, "duplicated across the predefined splits"),
        )
        if reasons
    ]
    pairs = _stack_pairs(identical_matches + similar_matches)
    notes += _describe_pairs(entries, labels, splits, pairs[~np.isin(pairs, list(exclusions)).any(axis=1)])
    if has_divided_component:
        notes.append(
            "Near-duplicates connect too large a fraction of a class to split it, so only the closest pairs share a "
            "partition. If the images come from a few videos or subjects, identify those with data.group_pattern."
        )
    notes += _describe_group_overlap(np.delete(groups, list(exclusions)), np.delete(splits, list(exclusions)))
    reported_pairs = _select_reported_pairs(entries, splits, identical_matches + similar_matches, exclusions)
    return LeakageReport(exclusions, cluster_ids, sequence_ids, reported_pairs, notes)


def _merge_matches(matches: list[Match], new_matches: list[Match]) -> list[Match]:
    """Returns one match per pair: a verified one if possible. New pairs precede the near-duplicates of `matches`."""
    verified_matches = [match for match in matches + new_matches if match.kind != "near"]
    pairs = {frozenset(match[:2]) for match in matches}
    ordered_matches = [match for match in new_matches if frozenset(match[:2]) not in pairs] + matches
    best_matches = {frozenset(match[:2]): match for match in reversed(verified_matches)}
    return list(
        {frozenset(match[:2]): best_matches.get(frozenset(match[:2]), match) for match in ordered_matches}.values()
    )


def _collect_constraints(
    groups: np.ndarray,
    splits: np.ndarray,
    thumbnails: np.ndarray,
    identical_matches: list[Match],
    similar_matches: list[Match],
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the hard and soft pairs for `assign_clusters`."""
    _, first_members, group_ids = np.unique(groups, return_index=True, return_inverse=True)
    group_pairs = np.column_stack([np.arange(len(groups)), first_members[group_ids]])[groups != ""]
    # Identical blank images would merge all groups that contain one, although they do not identify a subject.
    identical_matches = [
        match for match in identical_matches if not groups[match.second] or np.ptp(thumbnails[match.second])
    ]
    # Shuffled video frames can form a chain of verified duplicates. A chain with distant members gives soft pairs.
    pairs, is_duplicate = (
        _stack_pairs(similar_matches),
        np.array([match.kind == "duplicate" for match in similar_matches], bool),
    )
    roots = find_components(len(groups), pairs[is_duplicate])
    members = np.unique(pairs[is_duplicate])
    distant_members = members[compute_distances(thumbnails, members, roots[members]) > MAX_DUPLICATE_DISTANCE]
    is_hard = is_duplicate & ~np.isin(roots[pairs[:, 0]], roots[distant_members])
    is_soft = ~is_hard & (splits[pairs] != _SPLIT_INDICES["test"]).all(axis=1)
    return np.concatenate([group_pairs, _stack_pairs(identical_matches), pairs[is_hard]]), pairs[is_soft]


def _find_exclusions(
    entries: Sequence[Entry], splits: np.ndarray, representatives: list[int], similar_matches: list[Match]
) -> tuple[dict[int, str], dict[int, str]]:
    """Returns the exclusion reasons for label conflicts and for duplicates of held-out images, from direct matches."""
    members: dict[int, list[int]] = {}
    references: dict[int, list[int]] = {}  # The representative, then its first member with a different label, if any.
    for index, representative in enumerate(representatives):
        members.setdefault(representative, []).append(index)
        references.setdefault(representative, [representative])
        if len(references[representative]) == 1 and entries[index].label != entries[representative].label:
            references[representative].append(index)

    edges = [Match(index, index, "duplicate") for index, indices in members.items() if len(indices) > 1]
    for first, second, kind in similar_matches:
        if kind != "near":
            edges += [Match(first, second, kind), Match(second, first, kind)]
    conflicts: dict[int, str] = {}
    leaks: dict[int, str] = {}
    for first, second, kind in edges:
        for index, reference in itertools.product(members[first], references[second]):
            path, label, split = entries[reference].path, entries[reference].label, _SPLIT_NAMES[splits[reference]]
            # A different crop can have a different valid label, so only uncropped duplicates conflict.
            if kind == "duplicate" and entries[index].label != label:
                conflicts.setdefault(index, f"the same image as {path}, which is labelled {label}")
            elif splits[index] < splits[reference]:
                leaks.setdefault(index, f"{_RELATIONS[kind]} of {path}, which is in the {split} split")
    return conflicts, {index: reason for index, reason in leaks.items() if index not in conflicts}


def _select_reported_pairs(
    entries: Sequence[Entry], splits: np.ndarray, matches: list[Match], exclusions: dict[int, str]
) -> list[dict[str, Any]]:
    """Returns the matches with the highest priority. The keys and `kind` values are part of the run format."""

    def get_priority(match: Match) -> tuple[bool, ...]:
        first, second, is_verified = match.first, match.second, match.kind != "near"
        is_excluded = is_verified and (first in exclusions or second in exclusions)
        return is_excluded, entries[first].label != entries[second].label, splits[first] != splits[second], is_verified

    records = []
    for match in sorted(matches, key=get_priority, reverse=True)[:MAX_REPORTED_PAIRS]:
        first, second = (entries[index] for index in sorted((match.first, match.second)))
        kind = "near" if match.kind == "near" else "copy"
        labels = [first.label, second.label]
        records.append({"first": first.path, "second": second.path, "kind": kind, "labels": labels})
    return records


def _describe_pairs(
    entries: Sequence[Entry], labels: np.ndarray, splits: np.ndarray, pairs: np.ndarray
) -> Iterator[str]:
    """Yields notes on the matching `pairs` that remain after exclusion."""
    spans_splits = np.not_equal(*splits[pairs.T])
    if image_count := len(np.unique(pairs[~spans_splits])):
        yield f"{image_count:,} images have a duplicate or near-duplicate; generated splits do not divide a pair."
    for subset, condition in (
        (pairs[np.not_equal(*labels[pairs.T])], "with different labels"),
        (pairs[spans_splits], "across the predefined splits, which may inflate the scores"),
    ):
        if len(subset):
            example = " and ".join(entries[index].path for index in subset[0])
            yield f"Found {format_count(len(subset), 'near-duplicate pair')} {condition}; the closest is {example}."


def _describe_group_overlap(groups: np.ndarray, splits: np.ndarray) -> Iterator[str]:
    split_counts = Counter(group for group, _ in set(zip(groups.tolist(), splits.tolist(), strict=True)) if group)
    if names := sorted(group for group, split_count in split_counts.items() if split_count > 1):
        count_text = format_count(len(names), "group")
        yield f"Found {count_text} in several predefined splits, which may inflate the scores: {format_list(names)}."


def _stack_pairs(matches: list[Match]) -> np.ndarray:
    return np.array([(match.first, match.second) for match in matches], int).reshape(-1, 2)
