"""What surrounds a pickled record: the format's version, a checksum and who wrote it."""

from __future__ import annotations

import platform
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from typing import Any

from pmgp.posterior.io.pickling import PublicPickler

FORMAT_VERSION = 2
FROM_A_TRACE = "or build the model again and pass gp.posterior its trace, kept as NetCDF."


@cache
def _installed() -> dict[str, str]:
    names = "pmgp", "pymc", "pytensor", "numpy", "pandas"
    return {"python": platform.python_version()} | {name: version(name) for name in names}


def seal(record: Mapping[str, Any]) -> tuple[int, dict[str, Any], bytes]:
    """Return the version, the header and the payload. Any Python can read the first two."""
    pickler = PublicPickler(record)
    payload = pickler.dumps()
    header = {"written_by": _installed(), "has_code": pickler.has_code, "crc": zlib.crc32(payload)}
    return FORMAT_VERSION, header, payload


class UnreadableError(ValueError):
    """A saved posterior cannot be opened, for the reason given."""


@contextmanager
def opened(format_version: int, *contents: Any) -> Iterator[bytes]:
    """Yield the payload if it can be read here, and explain any failure to build from it."""
    if format_version > FORMAT_VERSION:
        raise UnreadableError(
            f"The posterior was saved in format version {format_version}, and this pmgp reads up "
            f"to version {FORMAT_VERSION}. Upgrade pmgp."
        )
    header, payload = contents
    if zlib.crc32(payload) != header["crc"]:
        raise UnreadableError(
            "The saved posterior is damaged: its checksum is wrong. Copy it again in binary mode, "
            "or save it again."
        )
    theirs, ours = header["written_by"], _installed()
    python = theirs["python"].rpartition(".")[0]
    # Another version's bytecode can crash the interpreter.
    if header["has_code"] and python != ours["python"].rpartition(".")[0]:
        raise UnreadableError(
            f"The posterior holds functions that were compiled by Python {python}, and this is "
            f"Python {ours['python']}. Load it with Python {python}, {FROM_A_TRACE}"
        )
    other = ", ".join(f"{name} {each}" for name, each in theirs.items() if each != ours.get(name))
    fix = f"Load it with {other}, as it was saved" if other else "Install what its functions import"
    with rebuilding(fix):
        yield payload


@contextmanager
def rebuilding(fix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Unpickling runs the code of other libraries and of the user.
        raise UnreadableError(
            f"The posterior cannot be rebuilt ({type(error).__name__}: {error}). {fix}, "
            + FROM_A_TRACE
        ) from error
