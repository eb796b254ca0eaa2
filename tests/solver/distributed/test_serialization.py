import math

import numpy as np
import pytest

from kernmill_solver.distributed.serialization import deserialize_result, serialize_result


def test_round_trip_is_exact():
    result = {"values": [0.1 + 0.2, math.inf, None], "array": np.arange(3, dtype=np.float32) / 3}
    restored = deserialize_result(serialize_result(result))
    assert restored["values"] == result["values"]
    assert restored["array"].tobytes() == result["array"].tobytes()


def test_arbitrary_objects_are_rejected():
    with pytest.raises(TypeError, match="not registered"):
        serialize_result(object())
    with pytest.raises(ValueError, match="allow_pickle"):
        serialize_result(np.array([object()]))
