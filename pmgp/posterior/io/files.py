"""Writes a file whole or not at all, and reads a pickled posterior of any version."""

from __future__ import annotations

import os
import pickle
import shutil
import tempfile
from pathlib import Path
from typing import Any

from pmgp.posterior.io.envelope import FROM_A_TRACE, UnreadableError
from pmgp.posterior.io.version1 import OldUnpickler


def write(path: str | os.PathLike[str], contents: bytes) -> None:
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"The folder {target.parent} does not exist. Create it, or save to another one."
        )
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Add a file's name, such as fit.pkl.")
    # A rename within one file system is atomic.
    with tempfile.TemporaryDirectory(prefix=".pmgp-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        with draft.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def not_a_posterior(path: str | os.PathLike[str], found: str) -> UnreadableError:
    return UnreadableError(
        f"{path} is not a saved posterior: {found}. Pass a file that post.save wrote. For a trace, "
        "use gp.posterior(az.from_netcdf(path))."
    )


def read(path: str | os.PathLike[str]) -> Any:
    """Return what the file holds, with stand-ins for any internals of format version 1."""
    source = Path(path).expanduser()
    if not source.exists():
        missing = "no such file" if source.parent.is_dir() else f"no folder {source.parent}"
        raise FileNotFoundError(
            f"{path} cannot be loaded: there is {missing}. Pass the path that post.save was given."
        )
    with source.open("rb") as file:
        # Text could pass for the oldest pickles, whose instructions are letters.
        if (start := file.peek(1)[:1]) != pickle.PROTO:
            raise not_a_posterior(path, "it is not a pickle" if start else "it is empty")
        try:
            return OldUnpickler(file).load()
        except UnreadableError:
            raise
        except (EOFError, pickle.UnpicklingError) as error:
            raise UnreadableError(
                f"{path} is truncated or damaged ({error}). Copy it again, or save it again."
            ) from error
        except Exception as error:  # Unpickling runs the code of other libraries and of the user.
            raise UnreadableError(
                f"{path} cannot be unpickled ({type(error).__name__}: {error}). If it is a "
                f"posterior, load it with the packages that wrote it, {FROM_A_TRACE}"
            ) from error
