"""Survival functions in natural log space, so that p-values that underflow can still be ranked."""

import math

from featurestream.stats.kernel import kernel, subroutine

_TOLERANCE = 1e-15
_LENTZ_FLOOR = 1e-300
_MAX_ITERATIONS = 100_000


@kernel
def compute_normal_log_p(z: float) -> float:
    """Return log P(|Z| ≥ |z|) for a standard normal Z."""
    if abs(z) < 30:
        return math.log(math.erfc(abs(z) / math.sqrt(2)))
    return compute_chi_squared_log_sf(z * z, 1.0)


@kernel
def compute_chi_squared_log_sf(statistic: float, df: float) -> float:
    """Return log P(χ² ≥ statistic), by the incomplete gamma function (DLMF 8.7.1 and 8.9.2)."""
    if statistic <= 0 or df <= 0:
        return 0.0
    a, x = df / 2, statistic / 2
    log_prefactor = a * math.log(x) - x - math.lgamma(a)
    if x < a + 1:
        term = total = 1 / a
        while term > total * _TOLERANCE:
            a += 1
            term *= x / a
            total += term
        return math.log1p(-math.exp(log_prefactor) * total)
    fraction = c = x + 1 - a
    d = 0.0
    for i in range(1, _MAX_ITERATIONS):
        c, d = _apply_lentz_step(c, d, i * (a - i), x + 2 * i + 1 - a)
        fraction *= c * d
        if abs(c * d - 1) < _TOLERANCE:
            break
    return log_prefactor - math.log(fraction)


@kernel
def compute_f_log_sf(statistic: float, df: float, residual_df: float) -> float:
    """Return log P(F ≥ statistic), as the equivalent log P(Beta(a, b) ≤ x)."""
    if statistic <= 0 or df <= 0:
        return 0.0
    x, a, b = residual_df / (residual_df + df * statistic), residual_df / 2, df / 2
    if x >= 1:
        return 0.0
    if x < (a + 1) / (a + b + 2):
        return _compute_beta_log_cdf(x, a, b)
    return math.log1p(-math.exp(_compute_beta_log_cdf(1 - x, b, a)))


@subroutine
def _compute_beta_log_cdf(x: float, a: float, b: float) -> float:
    """Evaluate the continued fraction of DLMF 8.17.22, which converges quickly below the mean."""
    fraction = c = 1.0
    d = 0.0
    for i in range(1, _MAX_ITERATIONS):
        m = i // 2
        numerator = -(a + m) * (a + b + m) if i % 2 else m * (b - m)
        c, d = _apply_lentz_step(c, d, numerator * x / ((a + i - 1) * (a + i)), 1.0)
        fraction *= c * d
        if abs(c * d - 1) < _TOLERANCE:
            break
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return a * math.log(x) + b * math.log1p(-x) - log_beta - math.log(a * fraction)


@subroutine
def _apply_lentz_step(c: float, d: float, a: float, b: float) -> tuple[float, float]:
    """Return Lentz's ratios C and D after the partial numerator ``a`` and denominator ``b``."""
    c = b + a / c
    d = b + a * d
    return c if c != 0 else _LENTZ_FLOOR, 1 / (d if d != 0 else _LENTZ_FLOOR)
