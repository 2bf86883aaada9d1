"""Writes version<N>.tar.xz: posteriors as the pmgp in use pickles them, and what they predict.

Write each format version once. Version 1 comes from commit 8c21a20:

    git worktree add ../old 8c21a20
    PYTHONPATH=../old python tests/posterior/io/write_archive.py
"""

import io
import json
import os
import sys
import tarfile
from pathlib import Path


def main():
    # The files are to hold no path of this machine, and PyTensor notes one on every variable.
    os.environ["PYTENSOR_FLAGS"] = "traceback__limit=0"
    import cases
    import cloudpickle

    cloudpickle.register_pickle_by_value(cases)
    posteriors, predicted = {}, {"python": list(sys.version_info[:2])}
    for name, build in cases.OLD.items():
        case = build()
        result, posteriors[name] = case.predict(case.post), case.post
        predicted[name] = {key: result[key].values.tolist() for key in ("mean", "sd")}
    version = case.post.__reduce__()[1][0] if hasattr(case.post, "save") else 1

    with tarfile.open(Path(__file__).with_name(f"version{version}.tar.xz"), "w:xz") as tar:
        # cloudpickle notes the file of a function's module.
        for module in list(sys.modules.values()):
            if "__file__" in vars(module):
                del module.__file__
        files = {f"{name}.pkl": cloudpickle.dumps(post) for name, post in posteriors.items()}
        for name, contents in (files | {"predicted.json": json.dumps(predicted).encode()}).items():
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            tar.addfile(member, io.BytesIO(contents))


if __name__ == "__main__":
    main()
