"""Conditional independence tests, and the result type that they share.

``pool`` stores the columns, ``regression`` computes Fisher's z and Wilks' lambda, ``g_squared``
computes G², ``choice`` runs the test that fits the column types, and ``subsets`` searches for
separating sets.
"""

import math
from typing import NamedTuple

from featurestream.decisions import Statistic
from featurestream.stats import distributions
from featurestream.stats.kernel import kernel, subroutine


class TestResult(NamedTuple):
    """The result of testing a column against the target, given a conditioning set."""

    statistic_type: int  # A value of ``Statistic``; ``NONE`` if there are too few rows to test.
    statistic: float  # r² for Fisher's z: z costs as much as the test, and is rarely needed.
    df: float
    residual_df: float
    explained_fraction: float  # Of the target's residual variance, or conditional entropy.
    is_collinear: bool  # Whether the conditioning set determines the column.


@subroutine
def make_untestable_result() -> TestResult:
    return TestResult(Statistic.NONE.value, 0.0, 0.0, 0.0, 0.0, False)


@subroutine
def compute_score(statistic_type: int, statistic: float, residual_df: float) -> float:
    """Return the statistic as decisions report it: z for Fisher's z, otherwise unchanged."""
    if statistic_type == Statistic.FISHER_Z.value:
        return math.sqrt(residual_df) * math.atanh(math.sqrt(statistic))
    return statistic


@kernel
def compute_log_p(statistic_type: int, statistic: float, df: float, residual_df: float) -> float:
    """Return the natural logarithm of the p-value."""
    if statistic_type == Statistic.FISHER_Z.value:
        z = compute_score(statistic_type, statistic, residual_df)
        return distributions.compute_normal_log_p(z)
    if statistic_type == Statistic.G2.value:
        return distributions.compute_chi_squared_log_sf(statistic, df)
    return distributions.compute_f_log_sf(statistic, df, residual_df)
