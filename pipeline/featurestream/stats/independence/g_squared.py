"""The G² test of categorical columns, summed over the strata of the conditioning set.

``indices`` lists the conditioning set, then the tested column x, then the target y. Only the levels
present in a stratum count towards its degrees of freedom. Entropies are multiplied by the row
count, in the fixed-point units of ``n_log_n``.
"""

import numpy as np

from featurestream.columns import Floats
from featurestream.decisions import Statistic
from featurestream.stats.independence import TestResult
from featurestream.stats.information import NATS_PER_UNIT, popcount
from featurestream.stats.kernel import Integers, Words, subroutine


@subroutine
def compute_packed_g_squared(
    planes: Words, indices: Integers, level_counts: Integers, n_log_n: Integers
) -> TestResult:
    """Compute G² by popcounts over bit planes, which is faster for a table of few cells."""
    x, y, word_count = indices[-2], indices[-1], planes.shape[2]
    stratum_count = 1
    for k in range(len(indices) - 2):
        stratum_count *= level_counts[k]
    mask, y_counts = np.empty(word_count, np.int64), np.zeros(level_counts[-1], np.int64)
    y_entropy = y_given_x = df = varying_count = 0
    for stratum in range(stratum_count):
        for word in range(word_count):
            mask[word] = -1
        for k in range(len(indices) - 2):
            index, level = indices[k], stratum % level_counts[k]
            stratum //= level_counts[k]
            for word in range(word_count):
                mask[word] &= planes[index, level, word]
        row_count = x_present = y_present = 0
        for i in range(level_counts[-2]):
            x_count = 0
            for j in range(len(y_counts)):
                count = 0
                for word in range(word_count):
                    bits = np.uint64(mask[word]) & planes[x, i, word] & planes[y, j, word]
                    count += popcount(bits)
                x_count += count
                y_counts[j] += count
                y_given_x -= n_log_n[count]
            y_given_x += n_log_n[x_count]
            x_present += x_count > 0
            row_count += x_count
        y_entropy += n_log_n[row_count]
        for j in range(len(y_counts)):
            y_entropy -= n_log_n[y_counts[j]]
            y_present += y_counts[j] > 0
            y_counts[j] = 0
        df += (x_present - 1) * (y_present - 1) * (row_count > 0)
        varying_count += x_present > 1
    return _make_result(y_entropy, y_given_x, df, varying_count)


@subroutine
def compute_g_squared(
    codes: Floats, indices: Integers, level_counts: Integers, n_log_n: Integers
) -> TestResult:
    """Compute G² for any number of levels, by sorting the rows into strata."""
    x, y, row_count = codes[indices[-2]], codes[indices[-1]], codes.shape[1]
    x_level_count, y_level_count = level_counts[-2], level_counts[-1]
    rows = np.empty(row_count, np.int64)
    for row in range(row_count):
        rows[row] = row
    for k in range(len(indices) - 2):
        rows = _sort_rows(rows, codes[indices[k]], level_counts[k])
    cells = np.zeros(x_level_count * y_level_count, np.int64)
    x_counts, y_counts = np.zeros(x_level_count, np.int64), np.zeros(y_level_count, np.int64)
    y_entropy = y_given_x = df = varying_count = start = 0
    for rank in range(row_count):
        row = rows[rank]
        i, j = int(x[row]), int(y[row])
        cells[i * y_level_count + j] += 1
        x_counts[i] += 1
        y_counts[j] += 1
        ends_stratum = rank + 1 == row_count
        for k in range(0 if ends_stratum else len(indices) - 2):
            ends_stratum |= codes[indices[k], row] != codes[indices[k], rows[rank + 1]]
        if ends_stratum:
            # Each count is cleared when first visited, so a sparse table costs only its rows.
            x_present = y_present = 0
            for stratum_rank in range(start, rank + 1):
                i, j = int(x[rows[stratum_rank]]), int(y[rows[stratum_rank]])
                if cells[i * y_level_count + j]:
                    y_given_x += n_log_n[x_counts[i]] - n_log_n[cells[i * y_level_count + j]]
                    y_entropy -= n_log_n[y_counts[j]]
                    x_present += x_counts[i] > 0
                    y_present += y_counts[j] > 0
                    cells[i * y_level_count + j] = x_counts[i] = y_counts[j] = 0
            y_entropy += n_log_n[rank + 1 - start]
            df += (x_present - 1) * (y_present - 1)
            varying_count += x_present > 1
            start = rank + 1
    return _make_result(y_entropy, y_given_x, df, varying_count)


@subroutine
def _sort_rows(rows: Integers, codes: Floats, level_count: int) -> Integers:
    """Return ``rows`` ordered by their ``codes``, by a stable counting sort."""
    starts, out = np.zeros(level_count + 1, np.int64), np.empty(len(rows), np.int64)
    for row in range(len(codes)):
        starts[int(codes[row]) + 1] += 1
    for level in range(level_count):
        starts[level + 1] += starts[level]
    for rank in range(len(rows)):
        level = int(codes[rows[rank]])
        out[starts[level]] = rows[rank]
        starts[level] += 1
    return out


@subroutine
def _make_result(y_entropy: int, y_given_x: int, df: int, varying_count: int) -> TestResult:
    """``varying_count`` is the number of strata in which x has several levels."""
    information = max(y_entropy - y_given_x, 0)
    statistic, fraction = 2 * information * NATS_PER_UNIT, information / max(y_entropy, 1)
    return TestResult(Statistic.G2.value, statistic, 1.0 * df, 0.0, fraction, varying_count == 0)
