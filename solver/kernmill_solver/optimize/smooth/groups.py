"""Problems of similar size in rectangular arrays, so that one NumPy call serves all of them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kernmill_solver.optimize.losses import SmoothLoss
from kernmill_solver.optimize.problem import ProblemBatch

_MAX_GROUP_CELLS = 2**21  # a group's Gram matrices should fit in the CPU's cache
_MIN_SIZE_RATIO = 0.7  # limits the padding


class ProblemGroup(NamedTuple):
    """Problems that are solved together. Each is padded with its first row, at a cost of 0.

    Attributes
    ----------
    loss : SmoothLoss
    indices : ndarray of shape (n_problems,)
        Each problem's index in its batch.
    positions : ndarray of shape (n_problems, n_rows)
        Each row's position in the batch's stacked arrays.
    rows, targets, costs : ndarray of shape (n_problems, n_rows)
    is_padding : ndarray of shape (n_problems, n_rows)
    bias_offsets : ndarray of shape (n_problems,)
        Is added to the bias that is fitted to `targets`.
    """

    loss: SmoothLoss
    indices: np.ndarray
    positions: np.ndarray
    rows: np.ndarray
    targets: np.ndarray
    costs: np.ndarray
    is_padding: np.ndarray
    bias_offsets: np.ndarray


def group_problems(problems: ProblemBatch) -> list[ProblemGroup]:
    """Partition the problems that have any rows into groups, largest first."""
    stacked, costs, groups = problems.stacked, problems.stacked.costs, []
    assert stacked.loss is not None
    for indices in _partition_by_size(problems.sizes):
        sizes = problems.sizes[indices, None]
        columns = np.arange(sizes.max())
        is_padding = columns >= sizes
        positions = problems.offsets[indices, None] + np.where(is_padding, 0, columns)
        targets, group_costs = stacked.targets[positions], costs[positions] * ~is_padding
        if stacked.loss is SmoothLoss.SQUARED:
            offsets = np.median(targets, axis=1)  # a large offset would cost precision
            targets = targets - offsets[:, None]
        else:
            # With one class, the loss tends to 0 as the bias diverges. Such a problem is left out
            # of the objective, and its bias is the log-odds by Laplace's rule of succession.
            signs = np.sign(targets * group_costs)
            only_sign = np.sign(signs.max(axis=1) + signs.min(axis=1))
            offsets = only_sign * np.log1p(sizes[:, 0])
            group_costs[only_sign != 0] = 0
        rows = stacked.rows[positions]
        groups.append(
            ProblemGroup(
                stacked.loss, indices, positions, rows, targets, group_costs, is_padding, offsets
            )
        )
    return groups


def _partition_by_size(sizes: np.ndarray) -> Iterator[np.ndarray]:
    remaining = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    while len(remaining):
        max_size = sizes[remaining[0]]
        indices = remaining[: max(1, _MAX_GROUP_CELLS // max_size**2)]
        indices = indices[sizes[indices] >= _MIN_SIZE_RATIO * max_size]
        yield indices
        remaining = remaining[len(indices) :]


def sum_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return each problem's dot product, of shape (n_problems, 1)."""
    return np.vecdot(left, right)[:, None]


def divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide, with a result of 0 where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.inf)
