"""Runs each fuzz target on a fixed set of seeds."""

import random

import pytest

from tests.fuzzing import targets


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", targets.TARGETS)
def test_mutated_input_is_accepted_or_raises_input_error(target):
    accepted = []
    for seed in range(150):
        data = random.Random(seed).randbytes(48)
        print(data.hex())
        accepted.append(targets.is_accepted(target, data))
    assert 0 < sum(accepted) < len(accepted)
