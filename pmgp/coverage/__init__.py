"""How often a credible band holds a fixed true function, over repeated data."""

from pmgp.coverage.bias_aware import bias_aware_band
from pmgp.coverage.exact import band_coverage
from pmgp.coverage.study import FailedReplicateWarning, coverage_study

__all__ = ["FailedReplicateWarning", "band_coverage", "bias_aware_band", "coverage_study"]
