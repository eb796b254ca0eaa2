import numpy as np
import pytest

from kernmill_solver.kernels.cpu.kernel_set import build_kernel_set
from kernmill_solver.kernels.definitions import (
    KERNEL_DEFINITIONS,
    KernelTable,
    PairwiseMetric,
    PairwiseTerm,
    Profile,
)
from tests.solver.reference import KERNEL_TYPES


def test_stored_codes_keep_their_values():
    metrics = ["SQUARED_EUCLIDEAN", "MANHATTAN", "CHI2", "DOT", "INTERSECTION", "PRECOMPUTED"]
    assert [PairwiseMetric(code).name for code in range(6)] == metrics
    profiles = ["IDENTITY", "SQRT", "EXP", "SQRT_EXP", "POLYNOMIAL"]
    assert [Profile(code).name for code in range(5)] == profiles


def test_every_kernel_type_has_a_reference_and_a_valid_profile():
    assert set(KERNEL_DEFINITIONS) == {*KERNEL_TYPES, "precomputed"}
    for definition in KERNEL_DEFINITIONS.values():
        assert definition.profile.supports_metric(definition.metric)
    assert not Profile.EXP.supports_metric(PairwiseMetric.DOT)


@pytest.mark.parametrize("code", [-1, 99])
def test_unknown_codes_are_rejected(code):
    with pytest.raises(ValueError, match="not a valid PairwiseMetric"):
        PairwiseTerm(code, np.arange(2))
    table = KernelTable.from_pairwise_terms([PairwiseTerm(PairwiseMetric.DOT, np.arange(2))], 1.0)
    table.terms["profile"] = code
    with pytest.raises(ValueError, match="not a valid Profile"):
        build_kernel_set(np.eye(2), table).get_planner(np.float64)
