import numpy as np
import pytest
from scipy import special, stats

from featurestream.stats.distributions import (
    compute_chi_squared_log_sf,
    compute_f_log_sf,
    compute_normal_log_p,
)


@pytest.mark.parametrize("z", [0.0, 0.3, -1.96, 8.0, 29.9, 30.0, 400.0])
def test_normal_log_p_matches_scipy(z):
    expected = np.log(2) + special.log_ndtr(-abs(z))
    assert compute_normal_log_p(z) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("df", [1.0, 2.0, 7.0, 300.0])
def test_chi_squared_log_sf_matches_scipy(df):
    for statistic in [0.0, 0.01, 1.0, df, df + 2, 40.0, 1000.0]:
        expected = stats.chi2.logsf(statistic, df)
        assert compute_chi_squared_log_sf(statistic, df) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("df", "residual_df"), [(1.0, 3.0), (2.0, 50.0), (12.0, 7.5), (40.0, 5000.0)]
)
def test_f_log_sf_matches_scipy(df, residual_df):
    for statistic in [0.0, 0.05, 1.0, 2.5, 30.0]:
        expected = stats.f.logsf(statistic, df, residual_df)
        assert compute_f_log_sf(statistic, df, residual_df) == pytest.approx(expected, rel=1e-8)


def test_log_sf_is_accurate_where_the_probability_underflows():
    # With df = 2, both have closed forms.
    assert compute_chi_squared_log_sf(1e6, 2.0) == pytest.approx(-5e5)
    assert compute_f_log_sf(1e4, 2.0, 1e4) == pytest.approx(-5e3 * np.log(3))
