"""Sums whose order, unlike that of threaded BLAS, depends only on the length."""

from featurestream.columns import Floats
from featurestream.stats.kernel import reduction_kernel


@reduction_kernel
def compute_dot(vectors: Floats, left: int, right: int) -> float:
    """Multiply two rows of ``vectors``. Passing them as views would cost reference counting."""
    total = 0.0
    for row in range(vectors.shape[1]):
        total += vectors[left, row] * vectors[right, row]
    return total


@reduction_kernel
def compute_sum(values: Floats) -> float:
    total = 0.0
    for row in range(len(values)):
        total += values[row]
    return total
