"""Selects the directory level that contains the classes."""

import collections
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from imgclf.data.sources.catalog import casefold_name, get_natural_sort_key, match_split
from imgclf.data.sources.directories import PathParts
from imgclf.data.sources.directory_tree import (
    FOLD_NAME,
    REPETITION_NAME,
    SHARD_NAME,
    Tree,
    build_tree,
    get_branching_node,
    is_generic_name,
    is_shard_name,
    is_site_name,
)
from imgclf.data.sources.subject_paths import is_subject_name
from imgclf.errors import UserError
from imgclf.formatting import format_list

_NUMBERED_SUBJECT = re.compile(r"(?!(19|20)\d\d$)[1-9]\d{3,}|(p|s|id)[-_]?\d+", re.IGNORECASE)
_DOCUMENTATION_NAME = re.compile(
    r"(doc|example|sample|asset|fig|figure|plot|result|output|screenshot|demo|preview)s?|media|readme", re.IGNORECASE
)
_MIN_SUBJECT_COUNT = 5
_MIN_WRAPPER_FRACTION = 0.95
_MAX_LISTED_CLASSES = 20


def find_wrapper_directory(tree: Tree, classes: Sequence[str]) -> tuple[PathParts, Tree, list[str]]:
    """Returns (the directory that contains the classes or splits, its tree, the documentation directories outside)."""
    wrapper_path: PathParts = ()
    unused_directories: list[str] = []
    while True:
        names = [name for name in tree if name in classes or not _DOCUMENTATION_NAME.fullmatch(name)] or list(tree)
        if len(names) != 1 or not _is_wrapper_directory(names[0], tree[names[0]], classes):
            return wrapper_path, tree, unused_directories
        if len(tree) > 1 and not is_generic_name(names[0]):  # `sample` and `control` can both be classes.
            return wrapper_path, tree, unused_directories
        unused_directories += ["/".join((*wrapper_path, name)) for name in tree if name != names[0]]
        wrapper_path, tree = (*wrapper_path, names[0]), tree[names[0]]


def find_class_depth(directories: Collection[PathParts], config: ConfigDict) -> tuple[int, int | None]:
    """Returns the index of the class in each of `directories`, and that of the subject if it precedes the class."""
    depth, subject_depth = 0, None
    while True:
        names = {parts[depth] for parts in directories if len(parts) > depth}
        pairs = {parts[depth : depth + 2] for parts in directories if len(parts) > depth + 1}
        child_names = {child for _, child in pairs}
        if not pairs or {name for name, _ in pairs} != names or not names.isdisjoint(config.data.classes):
            return depth, subject_depth
        has_shared_classes = 1 < len(child_names) < len(pairs) and not all(map(REPETITION_NAME.fullmatch, child_names))
        has_many_names = len(names) >= max(_MIN_SUBJECT_COUNT, 2 * len(child_names)) and config.data.infer_groups
        is_selected = not child_names.isdisjoint(config.data.classes)
        is_shard_level = all(FOLD_NAME.fullmatch(name) or SHARD_NAME.fullmatch(name) for name in names)
        if not (is_shard_level or (has_shared_classes and all(map(is_site_name, names)))):
            is_subject = all(map(is_subject_name, names)) or (
                has_many_names and (is_selected or all(map(_NUMBERED_SUBJECT.fullmatch, names)))
            )
            if has_shared_classes and is_subject:
                subject_depth = depth if subject_depth is None else subject_depth
            elif not is_selected and not _contains_classes(directories, depth + 2, config.data.classes):
                return depth, subject_depth
        depth += 1


def check_class_level(root: Path, image_counts: Mapping[PathParts, int]) -> None:
    """Raises UserError unless the first path components in `image_counts`, are the only candidate classes."""
    tree = build_tree(image_counts)
    if len(tree) < 2:
        return
    if all(is_generic_name(name) or FOLD_NAME.fullmatch(name) for name in tree):
        raise UserError(
            f"The directories of {root} ({format_list(tree)}) are not class names. List the images in a CSV manifest; "
            "set data.label_pattern, as in '^(.+)_\\d+' for cat_12.jpg; or, if they are classes, list them in "
            "data.classes."
        )
    for name, children in tree.items():
        if len(child_names := get_branching_node(children).keys()) > 1 and child_names == tree.keys() - {name}:
            raise UserError(
                f"In {root}, {name} contains the same class directories as its parent. Move the siblings into a "
                f"directory named train and rename {name} to test, or exclude it with "
                f"{_format_classes_setting(child_names)}."
            )
    nested_names = [name for name in tree if len(get_branching_node(tree[name])) > 1]
    if len(nested_names) == 1:
        image_count = sum(
            directory_image_count
            for parts, directory_image_count in image_counts.items()
            if parts[:1] == (nested_names[0],)
        )
        if is_generic_name(nested_names[0]) or image_count >= _MIN_WRAPPER_FRACTION * sum(image_counts.values()):
            raise UserError(
                f"In {root}, only {nested_names[0]} has subdirectories. If those are the classes or splits, set "
                f"data.path to {nested_names[0]}; otherwise set {_format_classes_setting(tree)}."
            )
    if shared_names := _find_shared_subdirectories(tree):
        raise UserError(
            f"The classes of {root} can be {format_list(tree, 3)} or their subdirectories "
            f"{format_list(shared_names, 3)}. Set {_format_classes_setting(tree)} or "
            f"{_format_classes_setting(shared_names)}."
        )


def _is_wrapper_directory(name: str, children: Tree, classes: Sequence[str]) -> bool:
    """Returns whether `name`, the only directory at its level, is neither a split nor a class."""
    if not children or name in classes or match_split(name):
        return False
    return len(children) > 1 or any(children.values()) or any(map(match_split, children))


def _contains_classes(directories: Collection[PathParts], min_depth: int, classes: Sequence[str]) -> bool:
    return bool(classes) and set(classes) <= {name for parts in directories for name in parts[min_depth:]}


def _find_shared_subdirectories(tree: Tree) -> list[str]:
    """Returns the names of the second level if most occur in multiple directories, and they can be classes."""
    names = {casefold_name(name): name for children in tree.values() for name in get_branching_node(children)}
    parent_counts = collections.Counter(
        casefold_name(name) for children in tree.values() for name in get_branching_node(children)
    )
    shared_names = [names[key] for key, parent_count in parent_counts.items() if parent_count > 1]
    if len(shared_names) < 2 or 2 * len(shared_names) <= len(names):
        return []
    if all(map(str.isdigit, names)) and "0" not in names and len(names) >= _MIN_SUBJECT_COUNT:
        return []  # Subjects or recordings, numbered per class.
    predicates = (match_split, is_shard_name, is_subject_name, is_site_name, REPETITION_NAME.fullmatch)
    return (
        [] if all(any(predicate(name) for predicate in predicates) for name in shared_names) else list(names.values())
    )


def _format_classes_setting(classes: Collection[str]) -> str:
    names = sorted(classes, key=get_natural_sort_key)
    suffix = ",..." if len(names) > _MAX_LISTED_CLASSES else ""
    return f"data.classes={shlex.quote(','.join(names[:_MAX_LISTED_CLASSES]))}{suffix}"
