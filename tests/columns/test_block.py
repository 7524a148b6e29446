from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from featurestream.columns import convert_to_floats, is_categorical_type
from featurestream.errors import InputError


@pytest.mark.parametrize(
    ("column", "expected", "categorical"),
    [
        (pa.array([1, None, 2**60 + 1]), [1, np.nan, 2.0**60], False),
        (pa.array([0.5] * 9 + [None, 2.5]).slice(8), [0.5, np.nan, 2.5], False),
        (pa.chunked_array([[1.0], [None, 3.0]]), [1, np.nan, 3], False),
        (pa.array([None, None]), [np.nan, np.nan], False),
        (pa.array([], pa.float64()), [], False),
        (pa.array([Decimal("1.5")]), [1.5], False),
        (pa.array([date(1970, 1, 2), None]), [86_400, np.nan], False),
        (pa.array([timedelta(milliseconds=1500)]), [1.5], False),
        (pa.array([True, None, False]), [1, np.nan, 0], True),
        (pa.chunked_array([["b", "NA"], [None, "b"]]), [0, 1, np.nan, 0], True),
    ],
)
def test_arrow_types_convert_to_floats(column, expected, categorical):
    np.testing.assert_array_equal(convert_to_floats("x", column), expected)
    assert is_categorical_type(column.type) == categorical


def test_nested_type_is_rejected():
    with pytest.raises(InputError, match="'x' has type list"):
        convert_to_floats("x", pa.array([[1], [2]]))
