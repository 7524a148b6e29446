"""The tests given at most one member, which discard most columns of a wide numeric table.

They give the same results as ``run_test``, but allocate nothing and bypass the Gram cache. They
require a regular candidate and target, no kept columns, and independent rows.
"""

import numpy as np

from featurestream.columns import Floats
from featurestream.stats.independence import TestResult
from featurestream.stats.independence.choice import is_independent
from featurestream.stats.independence.pool import GIVEN_ONE, MARGINAL, TARGET, record_tests
from featurestream.stats.independence.regression import compute_partial_correlation
from featurestream.stats.kernel import inline_subroutine
from featurestream.stats.sums import compute_dot


@inline_subroutine
def prefilter_candidate(
    header: np.void, values: Floats, gram: Floats, uses_members: bool
) -> tuple[bool, int, TestResult]:
    """Test the candidate marginally and then, if ``uses_members``, given each member.

    Return whether a test shows independence of the target, the index of its given member or 0, and
    its result. If none does, the result is the marginal test's, and the steps count the tests.
    """
    candidate, df = header["column_count"], header["row_count"] - 3.0
    xy, yy = compute_dot(values, candidate, TARGET), gram[TARGET, TARGET]
    result = relevance = compute_partial_correlation(1.0, xy, yy, 1.0, yy, df)
    stop = candidate if uses_members & (header["irregular_count"] == 0) else 1
    z = TARGET
    while not is_independent(header, result):
        z += 1
        if z == stop:
            return False, 0, relevance
        xz, yz = compute_dot(values, candidate, z), gram[z, TARGET]
        xx_given_z, xy_given_z, yy_given_z = 1 - xz * xz, xy - xz * yz, yy - yz * yz
        result = compute_partial_correlation(xx_given_z, xy_given_z, yy_given_z, 1.0, yy, df - 1)
    record_tests(header, MARGINAL, 1)
    record_tests(header, GIVEN_ONE, z)
    return True, z, result
