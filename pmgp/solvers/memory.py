"""Refuses work that cannot fit, before anything is allocated."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from pmgp.errors import TooLargeError

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each version of Linux's control groups: the folder, the limit, the use, and the part of that
# which is file cache that would be given back.
_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def _room_in_containers() -> Iterator[int]:
    """Yield what is left under each limit on this process. psutil sees only the host."""
    paths = [Path()]
    with suppress(OSError):
        paths += [
            Path(line.split(":", 2)[2].lstrip("/")) for line in _OWN_GROUPS.read_text().splitlines()
        ]
    for path in {each for own in paths for each in (own, *own.parents)}:
        for root, limit, used, cached in _FILES:
            folder = _GROUPS / root / path
            # A group with no limit holds "max", and most of these files do not exist.
            with suppress(OSError, ValueError):
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield room + int(statistics.get(cached, 0))


def format_bytes(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else "under 1 MB"


def require_memory(size: float, job: str, way_out: str) -> None:
    """Refuse a job of `size` bytes that the machine or its container has no room for."""
    if size > 2**27 and size > (
        free := min([psutil.virtual_memory().available, *_room_in_containers()])
    ):
        raise TooLargeError(
            f"{job} needs {format_bytes(size)}, but {format_bytes(free)} is free. {way_out}"
        )
