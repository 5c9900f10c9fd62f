"""The location of imgclf's caches."""

import os
from pathlib import Path

import platformdirs


def get_cache_directory(name: str) -> Path:
    """Returns the subdirectory `name` of $IMGCLF_CACHE or of the user's cache directory, without creating it."""
    return Path(os.environ.get("IMGCLF_CACHE") or platformdirs.user_cache_dir("imgclf")) / name
