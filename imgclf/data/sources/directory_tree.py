"""Represents the directories that contain images as a tree, and classifies their names."""

import re
from collections.abc import Iterable

from imgclf.data.sources.catalog import search_split, tokenize_name
from imgclf.data.sources.directories import PathParts

FOLD_NAME = re.compile(r"(?:(?:cv[-_ ]?)?k?fold|cv)[-_ ]?(\d+|[a-z])", re.IGNORECASE)
SHARD_NAME = re.compile(r"(.*[-_ ])?(batch|part|chunk|shard|images?|imgs?)[-_ ]?\d+", re.IGNORECASE)
# Repeated acquisitions, years, dates, magnifications and sizes.
REPETITION_NAME = re.compile(
    r"(session|visit|day|scan|series|study|take|trial|cam(era)?)[-_ ]?\d+|(19|20)\d\d([-_.]?\d\d){0,2}|\d+(x\d*|px)",
    re.IGNORECASE,
)
IMAGE_WORDS = frozenset(("image", "images", "img", "imgs", "jpegimages"))
_GENERIC_WORDS = IMAGE_WORDS | {"data", "dataset", "set", "all", "raw", "files"}
_SITE_WORD = re.compile(r"site|hospital|clinic|cent(er|re)|institution|cohort|scanner|source|dataset|split")

type Tree = dict[str, Tree]  # The subdirectories that contain images, by name.


def build_tree(directories: Iterable[PathParts]) -> Tree:
    tree: Tree = {}
    for directory in directories:
        node = tree
        for name in directory:
            node = node.setdefault(name, {})
    return tree


def get_branching_node(tree: Tree) -> Tree:
    """Returns the first node of `tree` that does not have exactly one child."""
    return get_branching_node(next(iter(tree.values()))) if len(tree) == 1 else tree


def is_shard_name(name: str) -> bool:
    """Returns whether `name` denotes a unit of storage, as `batch2`, `images_png` and `fold_1` do."""
    return bool(SHARD_NAME.fullmatch(name) or FOLD_NAME.fullmatch(name) or IMAGE_WORDS & set(tokenize_name(name)))


def is_site_name(name: str) -> bool:
    """Returns whether `name` denotes an origin of images, as `site2` and `Hospital_A` do."""
    return any(map(_SITE_WORD.fullmatch, tokenize_name(name)))


def is_generic_name(name: str) -> bool:
    """Returns whether no word of `name` can denote a class: true for `Validation_Images`, false for `cat_images`."""
    words = tokenize_name(name)
    return bool(words) and all(word in _GENERIC_WORDS or search_split(word) for word in words)
