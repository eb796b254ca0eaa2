import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.json_depth import check_json_depth
from tests.solver.readers.helpers import DETERMINISTIC

STRINGS = st.text('[]{}"\\a', max_size=4)
DOCUMENTS = st.recursive(STRINGS, lambda inner: st.lists(inner) | st.dictionaries(STRINGS, inner))


def compute_depth(value):
    if not isinstance(value, dict | list):
        return 0
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(compute_depth, children), default=0)


@DETERMINISTIC
@given(DOCUMENTS)
def test_depth_equals_that_of_the_decoded_document(value):
    text = json.dumps([value]).encode()
    check_json_depth(text, compute_depth(value) + 1)
    with pytest.raises(InputError):
        check_json_depth(text, compute_depth(value))
