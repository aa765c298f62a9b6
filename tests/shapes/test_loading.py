"""The error messages for invalid array input."""

import numpy as np
import pytest

from iarap import InputError
from iarap.shapes.loading import load_shape


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (([[0, 0, 0], [1, 0]], [[0, 1, 2]]), "must be a pair of numeric arrays"),
        ((np.eye(3), [[0, 1]]), r"got arrays of shapes \(3, 3\) and \(1, 2\)"),
        ((np.diag([1, np.inf, 1]), [[0, 1, 2]]), r"must be finite, got \[0.0, inf, 0.0\] at index 1"),
        ((np.eye(3), [[0.0, 1.0, 2.0]]), "got dtype float64"),
        ((np.eye(3), [[1, 2, 3]]), r"within \[0, 2\], got values from 1 to 3"),
        (7, "got int"),
    ],
)
def test_invalid_source_is_rejected_with_the_received_value(source, message):
    with pytest.raises(InputError, match=message):
        load_shape(source)
