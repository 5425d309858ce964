"""How much of the host's memory this process may use. Slurm and containers limit it with a cgroup."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from layerwise.errors import LayerwiseError
from layerwise.units import format_bytes

LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")  # two of cgroup v2, and v1's


def usable_bytes(process: Path = Path("/proc/self")) -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with contextlib.suppress(OSError):  # only Linux has cgroups
        for folder in cgroup_folders(process):
            for name in LIMITS:
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    limits.append(int((folder / name).read_text()))
    return min(limits)


def require_room(offloaded_bytes: int) -> None:
    """For a plan from another machine. Past a cgroup's limit, the kernel kills a rank without a word."""
    if offloaded_bytes > usable_bytes():
        raise LayerwiseError(
            f"The plan offloads {format_bytes(offloaded_bytes)} on each node, but this job may use "
            f"{format_bytes(usable_bytes())} of the host's memory. Plan again with a lower `host_memory`."
        )


def cgroup_folders(process: Path) -> Iterator[Path]:
    """The process's memory cgroup and its ancestors, whose limits hold too. See cgroups(7) and proc(5)."""
    own: dict[str, Path] = {}
    for line in os.fsdecode((process / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        own |= dict.fromkeys(controllers.split(","), Path(path))  # v2 names no controller
    for line in os.fsdecode((process / "mountinfo").read_bytes()).splitlines():
        fields = line.split(" ")
        root, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        group = own.get("") if kind == "cgroup2" else own.get("memory") if "memory" in options else None
        if group is not None and group.is_relative_to(root):  # a container may mount only its own part
            inside = group.relative_to(root)
            yield from (mount_point / folder for folder in (inside, *inside.parents))
