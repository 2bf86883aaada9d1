"""Numba's disk cache, made so that a damaged or unwritable one only costs time."""

from __future__ import annotations

import hashlib
import os
import pickle
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core import caching, serialize
from numba.core.runtime import rtsys

_DIGEST_BYTES = 32


class _Files:
    """One file for each key, with a checksum, since machine code must never be half right.

    Numba's own files are numbered through an index, which two processes can leave crossed.
    """

    def __init__(self, folder: str, stem: str, stamp: Any) -> None:
        self.folder, self.stem, self.stamp = Path(folder), stem, stamp

    def _path(self, key: Any) -> Path:
        return (
            self.folder / f"{self.stem}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc"
        )

    def _digest(self, payload: bytes) -> bytes:
        return hashlib.sha256(repr(self.stamp).encode() + payload).digest()

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            stored = self._path(key).read_bytes()
            if stored[:_DIGEST_BYTES] == self._digest(payload := stored[_DIGEST_BYTES:]):
                return pickle.loads(payload)
        return None

    def save(self, key: Any, data: Any) -> None:
        payload = serialize.dumps(data)
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            (whole := Path(scratch, "code")).write_bytes(self._digest(payload) + payload)
            os.replace(whole, self._path(key))


class _Cache(caching.FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp(), caching.numba.__version__
        self._cache_file = _Files(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own first sets up its whole compiler, which takes longer than a small fit. Code
        # that hashes nothing needs only the runtime.
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, data)


def cached[T](compiler: T, function: Any) -> T:
    """Give a dispatcher or a C callback of `function` a disk cache, if any folder can hold one."""
    with suppress(RuntimeError, OSError):
        compiler._cache = _Cache(function)  # type: ignore[attr-defined]
    return compiler
