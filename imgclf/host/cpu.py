"""The host CPU's core count, model name and instruction set features."""

import os
import platform
import re
from pathlib import Path


def get_core_count() -> int:
    """Returns the number of cores in this process's affinity mask, which a job scheduler may restrict."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_processor_name() -> str:
    return _read_cpuinfo_field("model name") or platform.processor() or platform.machine()


def get_processor_features() -> str:
    """Returns a compatibility key for compiled code: the CPU feature flags, or the hostname if they are unavailable."""
    return _read_cpuinfo_field("flags|Features") or platform.node()


def _read_cpuinfo_field(name_pattern: str) -> str:
    path = Path("/proc/cpuinfo")
    match = path.exists() and re.search(rf"^(?:{name_pattern})\s*: (.+)", path.read_text(), re.MULTILINE)
    return match[1] if match else ""
