"""Refuses work that cannot fit, before anything is allocated."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from pmgp.errors import TooLargeError

# Smaller jobs are not worth the look at the system's files.
_ALWAYS_FITS = 2**27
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


def _room_in_process() -> Iterator[int]:
    """Yield what is left under `ulimit -v` and `ulimit -d`, where the system has those."""
    process = psutil.Process()
    for name, field in (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")):
        if hasattr(psutil, name):
            limit = process.rlimit(getattr(psutil, name))[0]
            if limit != psutil.RLIM_INFINITY:
                yield limit - getattr(process.memory_info(), field)


def format_bytes(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e6 else "under 1 MB"


def _free_bytes() -> int:
    rooms = psutil.virtual_memory().available, *_room_in_containers(), *_room_in_process()
    return max(min(rooms), 0)


def has_room(size: float) -> bool:
    """Whether the machine, its container and this process's limits all allow `size` more bytes."""
    return size <= _ALWAYS_FITS or size <= _free_bytes()


def require_memory(size: float, job: str, way_out: str) -> None:
    """Refuse a job of `size` bytes that there is no room for."""
    if not has_room(size):
        free = format_bytes(_free_bytes())
        raise TooLargeError(f"{job} needs {format_bytes(size)}, but {free} is free. {way_out}")
