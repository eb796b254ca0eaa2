import numpy as np
import pytest

from kernmill_solver.kernels.cpu.operator import CpuKernelOperator
from kernmill_solver.kernels.normalization import compute_ensemble_constants
from tests.solver.reference import make_kernels, make_rows


@pytest.mark.parametrize("name", ["stump", "perceptron"])
def test_sampled_classifiers_average_to_the_kernel(name):
    """The kernel plus Δ equals Δ times the mean of h(x)·h(z) over random classifiers h."""
    rng, rows = np.random.default_rng(0), make_rows("narrow", 12) * [1, 2, 3]
    kernels = make_kernels(rows, name)
    constant = compute_ensemble_constants(kernels, np.arange(12))[0]
    exact = constant + CpuKernelOperator(kernels).compute_block(np.arange(12))
    errors = []
    for classifier_count in (1_000, 400_000):
        if name == "stump":
            low, spread = rows.min(axis=0), np.ptp(rows, axis=0)
            column = rng.choice(3, classifier_count, p=spread / spread.sum())
            votes = np.sign(
                rows[:, column] - low[column] - spread[column] * rng.random(classifier_count)
            )
        else:
            centered = rows - rows.mean(axis=0)
            directions = rng.normal(size=(3, classifier_count))
            directions /= np.linalg.norm(directions, axis=0)
            radius = np.linalg.norm(centered, axis=1).max()
            votes = np.sign(centered @ directions - rng.uniform(-radius, radius, classifier_count))
        errors.append(
            np.abs(constant * votes @ votes.T / classifier_count - exact).max() / constant
        )
    assert errors[1] < 0.006 < 0.02 < errors[0]
