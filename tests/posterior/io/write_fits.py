"""Writes an archive with each model's trace, its saved posterior, and what that predicts.

Both come from commit bfeecd7, whose `LatentGP` had jitter of 1e-6 of the kernel's variance, and
whose `Vecchia` was on y, with neighbours from the initial point:

    git worktree add ../old bfeecd7
    PYTHONPATH=../old python tests/posterior/io/write_fits.py fits  # or vecchia_fits
"""

import io
import json
import os
import pickle
import sys
import tarfile
from pathlib import Path


def main(archive):
    # The files are to hold no path of this machine, and PyTensor notes one on every variable.
    os.environ["PYTENSOR_FLAGS"] = "traceback__limit=0,mode=FAST_COMPILE"
    import pymc as pm
    from fitted_models import ARCHIVES

    files, (models, new) = {}, ARCHIVES[archive]
    for name, build in models.items():
        with pm.Model():
            gp = build()
            step = pm.NUTS(max_treedepth=4, early_max_treedepth=4)
            trace = pm.sample(4, tune=25, chains=1, step=step, random_seed=1, progressbar=False)
        post = gp.posterior(trace)
        groups = {key: group.to_dataset() for key, group in trace.children.items()}
        groups["sample_stats"] = groups["sample_stats"][["lp", "tree_depth"]]
        record = {
            "trace": {key: group.to_dict() for key, group in groups.items()},
            "predicted": {key: post.predict(new)[key].values.tolist() for key in ("mean", "sd")},
        }
        files |= {f"{name}.json": json.dumps(record).encode(), f"{name}.pkl": pickle.dumps(post)}

    with tarfile.open(Path(__file__).with_name(f"{archive}.tar.xz"), "w:xz") as tar:
        for name, contents in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            tar.addfile(member, io.BytesIO(contents))


if __name__ == "__main__":
    main(sys.argv[1])
