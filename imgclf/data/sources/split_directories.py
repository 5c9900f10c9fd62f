"""Detects the directories that define splits."""

import collections
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from imgclf.data.sources.catalog import (
    UNLABELLED,
    casefold_name,
    is_unlabelled_name,
    map_split_names,
    match_split,
    search_split,
)
from imgclf.data.sources.directories import PathParts
from imgclf.data.sources.directory_tree import FOLD_NAME, Tree, get_branching_node, is_generic_name, is_shard_name
from imgclf.errors import UserError

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")


def find_split_directories(root: Path, tree: Tree, classes: Sequence[str], *, has_pattern: bool) -> dict[str, str]:
    """Returns the split, or `UNLABELLED`, by top-level name. Returns {} if the directories are not splits."""
    if not has_pattern and classes and tree.keys() >= set(classes):
        return {}
    splits = map_split_names(tree)
    exact_splits = {name: split for name in tree if (split := match_split(name))}
    unlabelled_splits = {name: UNLABELLED for name in tree if is_unlabelled_name(name) and name not in exact_splits}
    # A directory named `train` or `test` that contains only images may be a class.
    labelled_names = {name for name in splits if tree[name] or has_pattern}
    other_names = [name for name in tree if name not in splits and name not in unlabelled_splits]
    if labelled_names and "train" not in splits.values() and len(other_names) == 1 and is_generic_name(other_names[0]):
        return splits | {other_names[0]: "train"} | unlabelled_splits
    has_multiple_splits = len(set(splits.values())) > 1
    if labelled_names and not other_names and (has_multiple_splits or unlabelled_splits or splits == exact_splits):
        return splits | unlabelled_splits
    if labelled_names & exact_splits.keys() and (len(set(exact_splits.values())) > 1 or has_pattern):
        missing_splits = {name: splits[name] for name in labelled_names if splits[name] not in exact_splits.values()}
        return exact_splits | missing_splits | unlabelled_splits
    class_counts = collections.Counter(
        casefold_name(child) for name in splits for child in get_branching_node(tree[name])
    )
    if has_multiple_splits and (has_pattern or sum(split_count > 1 for split_count in class_counts.values()) > 1):
        return splits | unlabelled_splits
    if not classes and not has_pattern:
        _reject_ambiguous_splits(root, tree, splits, other_names)
    return {}


def count_split_wrappers(tree: Tree, splits: Mapping[str, str]) -> dict[str, int]:
    """Returns the number of levels between each split directory and its classes, as in `seg_test/seg_test/cat`."""
    depths = {}
    training_classes: set[str] = set()
    for name in sorted(splits, key=lambda name: splits[name] != "train"):
        node, depth = tree[name], 0
        while len(node) == 1:
            ((child_name, children),) = node.items()
            is_generic = child_name == name or search_split(child_name) == splits[name] or is_shard_name(child_name)
            has_classes = len(children) > 1 if splits[name] == "train" else training_classes.intersection(children)
            if child_name in training_classes or not (is_generic or has_classes):
                break
            node, depth = children, depth + 1
        depths[name] = depth
        training_classes.update(node if splits[name] == "train" else ())
    return depths


def separate_split_words(names: Collection[str]) -> dict[str, PathParts]:
    """Maps `cat_train` to (train, cat), if all `names` have that form and multiple classes occur in multiple splits."""
    pairs = {}
    for name in names:
        if not (split := search_split(name)):
            return {}
        label = _WORD.sub(lambda word: "" if is_generic_name(word[0]) else word[0], name).strip("-_ ")
        pairs[name] = (split, label)
    split_counts = collections.Counter(label for _, label in set(pairs.values()))
    has_classes = (
        all(map(_WORD.search, split_counts)) and sum(split_count > 1 for split_count in split_counts.values()) > 1
    )
    return dict(pairs) if has_classes and not any(map(is_shard_name, split_counts)) else {}


def find_nested_split_depth(root: Path, directories: Collection[PathParts]) -> int | None:
    """Returns the depth at which every one of `directories` has a split name, as `cat/train` has at depth 1."""
    for depth in range(1, min(map(len, directories), default=0)):
        names = {parts[depth] for parts in directories}
        splits = set(map(search_split, names))
        if "" in splits or (len(splits) == 1 and not all(map(match_split, names))):
            continue
        if all(map(FOLD_NAME.fullmatch, parent_names := {parts[depth - 1] for parts in directories})):
            raise UserError(
                f"Each fold directory of {root} contains split directories; set data.path to one of them, such "
                f"as {min(parent_names)}."
            )
        return depth
    return None


def _reject_ambiguous_splits(root: Path, tree: Tree, splits: Mapping[str, str], other_names: list[str]) -> None:
    if len(set(splits.values())) > 1 and not other_names:
        raise UserError(
            f"The split directories of {root} contain no class directories. Add them, list the images in a CSV "
            "manifest, or set data.label_pattern."
        )
    if list(map(match_split, splits)) == ["test"] and len(other_names) > 1 and not any(tree.values()):
        raise UserError(
            f"In {root}, {min(splits)} can be a class or an unlabelled test set. Rename it to unlabelled, or list the "
            "classes in data.classes."
        )
    for name in (name for name in splits if len(get_branching_node(tree[name])) > 1):
        for sibling in other_names:
            is_only_nested = splits[name] == "train" and not any(tree[other_name] for other_name in other_names)
            if tree[sibling].keys() == tree[name].keys() or (is_only_nested and len(other_names) <= 2):
                raise UserError(
                    f"In {root}, {name} is a split name but {sibling} is not. Rename {sibling} to train, validation, "
                    f"test or unlabelled; set data.path to {root / name}; or, if both are classes, list them in "
                    "data.classes."
                )
