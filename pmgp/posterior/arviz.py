"""ArviZ's statistics, loaded on first use: importing them takes as long as importing PyMC."""

from typing import Any


def array_stats() -> Any:
    from arviz_stats.base import array_stats

    return array_stats
