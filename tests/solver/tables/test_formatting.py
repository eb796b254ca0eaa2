import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kernmill_solver.tables.formatting import format_number, format_numbers
from tests.solver.readers.helpers import DETERMINISTIC


@DETERMINISTIC
@given(st.lists(st.floats() | st.floats(-1e3, 1e3) | st.integers(-(10**19), 10**19).map(float)))
def test_format_numbers_matches_format_number(values):
    assert format_numbers(np.array(values)) == list(map(format_number, values))
