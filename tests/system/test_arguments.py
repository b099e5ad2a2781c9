"""Checks on arguments."""

import numpy as np
import pytest

from ppl_bandits.system.arguments import check_integer


@pytest.mark.parametrize("value", [3, 3.0, np.int8(3), np.float32(3)])
def test_a_whole_number_of_any_type_is_an_integer(value):
    found = check_integer("runs", value)
    assert (found, type(found)) == (3, int)


@pytest.mark.parametrize("value", [True, np.True_, 2.5, "3", None, np.nan, np.inf, 0])
def test_anything_else_is_refused_by_name(value):
    with pytest.raises(ValueError, match="runs"):
        check_integer("runs", value)
