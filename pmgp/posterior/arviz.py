"""ArviZ's statistics, loaded on first use: importing them takes as long as importing PyMC."""

from functools import cache
from typing import Any

import numpy as np
from scipy import special, stats


@cache
def array_stats() -> Any:
    # ArviZ leaves a lazy JAX among the modules, which SciPy would load to ask whether an array is
    # one of JAX's. SciPy remembers the answer, so it is asked first.
    special.logsumexp(stats.rankdata(np.zeros(1)))
    from arviz_stats.base import array_stats

    return array_stats
