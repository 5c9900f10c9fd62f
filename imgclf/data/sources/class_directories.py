"""Infers labels, splits, folds and subjects from the directory levels, or labels from data.label_pattern."""

import collections
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from imgclf.data.sources.catalog import UNLABELLED, Catalog, Entry, Layout, match_split, search_split
from imgclf.data.sources.class_levels import check_class_level, find_class_depth, find_wrapper_directory
from imgclf.data.sources.columns import is_column_disabled
from imgclf.data.sources.directories import PathParts
from imgclf.data.sources.directory_tree import FOLD_NAME, Tree, build_tree
from imgclf.data.sources.split_directories import (
    count_split_wrappers,
    find_nested_split_depth,
    find_split_directories,
    separate_split_words,
)
from imgclf.errors import UserError
from imgclf.formatting import format_list


class _Directory(NamedTuple):
    names: PathParts  # Excludes the wrappers and the split directory.
    split: str = ""  # A split, `UNLABELLED` or "".
    error: str = ""  # Applies to the images without a label.


def read_class_directories(
    root: Path, images: Mapping[PathParts, Path], config: ConfigDict, *, allow_ambiguity: bool = False
) -> Catalog:
    """`images` are keyed by their path relative to `root`. If `allow_ambiguity`, the upper level is the class level."""
    image_counts = collections.Counter(parts[:-1] for parts in images)
    tree, notes = build_tree(image_counts), list[str]()
    pattern = _compile_label_pattern(root, images, tree, config, notes)
    layout = Layout(labels="data.label_pattern" if pattern else "directory names")
    directories = _assign_splits(root, image_counts, layout, config, has_pattern=pattern is not None)
    labelled_directories = {
        path: directory.names for path, directory in directories.items() if directory.split != UNLABELLED
    }
    class_depth, subject_depth = find_class_depth(labelled_directories.values(), config)
    if not (pattern or config.data.classes or allow_ambiguity):
        class_counts: collections.Counter[PathParts] = collections.Counter()
        for path, names in labelled_directories.items():
            class_counts[names[class_depth:]] += image_counts[path]
        check_class_level(root, class_counts)
    notes += [] if layout.splits else _describe_partial_splits(labelled_directories, class_depth, images)
    if folds := _find_folds(directories, config):
        layout.splits = "; ".join(filter(None, [layout.splits, "folds from the directory names"]))
    if subject_depth is not None and config.data.infer_groups:
        layout.groups = "the directories above the class directories"

    entries = []
    missing_label_error = "data.label_pattern does not match the file name" if pattern else "not in a class directory"
    for parts, file in images.items():
        if (path := parts[:-1]) not in directories:
            continue
        names, split, error = directories[path]
        if split == UNLABELLED or (error and not split):
            label, split = "", ""
        elif pattern:
            label = (match[1] or "") if (match := pattern.search(parts[-1])) else ""
        else:
            label = names[class_depth] if len(names) > class_depth else ""
        group = names[subject_depth] if layout.groups and subject_depth is not None and label else ""
        error = "" if label else error or missing_label_error
        entries.append(Entry("/".join(parts), label, file, group, split, error, folds.get(path, "")))
    return Catalog(entries, notes, layout=layout)


def _compile_label_pattern(
    root: Path, images: Collection[PathParts], tree: Tree, config: ConfigDict, notes: list[str]
) -> re.Pattern[str] | None:
    """Returns data.label_pattern if it matches a file name. Raises UserError if the images have no labels."""
    if config.data.label_pattern:
        pattern = re.compile(config.data.label_pattern)
        if any(pattern.search(parts[-1]) for parts in images):
            return pattern
        if len(tree) < 2:
            raise UserError(
                f"data.label_pattern {pattern.pattern} matches no file name in {root}, such as "
                f"{next(iter(images))[-1]}; change it, or use one directory per class."
            )
        notes.append("data.label_pattern matches no file name, so directory names are used as labels.")
    if not tree:
        raise UserError(
            f"The images in {root} have no labels. Use one directory per class, list them in a CSV manifest, "
            "or set data.label_pattern, as in '^([a-z]+)' for cat12.jpg."
        )
    return None


def _assign_splits(
    root: Path, paths: Collection[PathParts], layout: Layout, config: ConfigDict, *, has_pattern: bool
) -> dict[PathParts, _Directory]:
    """Returns the directories that are used, by path. Records the splits and the other directories in `layout`."""
    wrapper_path, tree, layout.unused_directories = find_wrapper_directory(build_tree(paths), config.data.classes)
    inner_paths = {
        path: path[len(wrapper_path) :] for path in paths if path[: len(wrapper_path)] == wrapper_path[: len(path)]
    }
    if (
        not any(tree.values())
        and tree.keys().isdisjoint(config.data.classes)
        and (split_label_pairs := separate_split_words(tree))
    ):
        inner_paths = {path: parts and split_label_pairs[parts[0]] for path, parts in inner_paths.items()}
        tree = build_tree(inner_paths.values())
    if splits := find_split_directories(
        root.joinpath(*wrapper_path), tree, config.data.classes, has_pattern=has_pattern
    ):
        layout.unused_directories += ["/".join((*wrapper_path, name)) for name in tree if name not in splits]
        split_names = [name for name in tree if name in splits and splits[name] != UNLABELLED]
        layout.splits = f"the directories {format_list(split_names)}"
        wrapper_depths = count_split_wrappers(tree, splits)
        class_parents = {
            parts[0] for parts in inner_paths.values() if parts and parts[1 + wrapper_depths.get(parts[0], 0) :]
        }
        directories = {}
        for path, parts in inner_paths.items():
            if not parts:
                directories[path] = _Directory((), error="not in a split directory")
            elif split := splits.get(parts[0]):
                is_unlabelled = split == UNLABELLED or (split != "train" and parts[0] not in class_parents)
                directories[path] = _Directory(parts[1 + wrapper_depths[parts[0]] :], split, UNLABELLED * is_unlabelled)
        return directories
    if (depth := find_nested_split_depth(root, inner_paths.values())) is None:
        return {path: _Directory(parts) for path, parts in inner_paths.items()}
    layout.splits = "the nested split directories"
    return {
        path: _Directory(parts[:depth] + parts[depth + 1 :], search_split(parts[depth]))
        for path, parts in inner_paths.items()
    }


def _find_folds(directories: Mapping[PathParts, _Directory], config: ConfigDict) -> dict[PathParts, str]:
    """Returns the fold by path, or {} if the directories define no folds."""
    folds = {path: next(filter(FOLD_NAME.fullmatch, directory.names), "") for path, directory in directories.items()}
    names = set(folds.values()) - {""}
    is_used = len(names) > 1 and names.isdisjoint(config.data.classes) and not is_column_disabled("split", config)
    return folds if is_used else {}


def _describe_partial_splits(
    directories: Mapping[PathParts, PathParts], class_depth: int, images: Collection[PathParts]
) -> list[str]:
    """Returns a note if only some images are in a split directory inside their class directory."""
    unsplit_paths = {
        path for path, names in directories.items() if not match_split("".join(names[class_depth + 1 :][:1]))
    }
    if len(unsplit_paths) in (0, len(directories)):
        return []
    paths = ("/".join(parts) for parts in images if parts[:-1] in unsplit_paths)
    return [
        "The split directories inside the class directories are not used as splits, because some images are "
        f"outside them: {format_list(paths)}. Move those images into a split directory."
    ]
