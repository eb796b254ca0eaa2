"""The stages of a fit, and a model of their cost in the CPU cycles of `KernelOperator.cost`."""

from typing import NamedTuple

CACHE_BYTES = 2**30
"""The memory for kernel values that are kept between passes."""

_MAX_FIRST_CENTERS = 256
_CENTER_GROWTH = 4
_ROWS_PER_CENTER = 16
_WARM_START_ROWS_PER_CENTER = 40
_MIN_HESSIAN_ROWS = 1000
_BYTES_PER_CENTER_PAIR = 40  # the penalty, the Hessian and their factors, and a previous factor

_STAGE_OVERHEAD_COST = 4e6  # per problem
_PRODUCT_COST = 1.5  # per kernel value, in both products
_CACHING_COST = 2.0  # per kernel value, mostly page faults
_MULTIPLY_ADD_COST = 1 / 14  # in float32
_TILED_COST_FRACTION = 0.5  # of the default kernel, whose other terms have structured products


class Stage(NamedTuple):
    """A fit with some of the centers, on a fraction of the rows. It warm-starts the next one."""

    center_count: int
    row_fraction: float


def plan_stages(row_count: int, center_count: int) -> list[Stage]:
    """Return stages of increasing size. The last has all centers and all rows."""
    stages = [Stage(center_count, 1.0)]
    if row_count > 3 * _WARM_START_ROWS_PER_CENTER * center_count:
        stages.append(Stage(center_count, _WARM_START_ROWS_PER_CENTER * center_count / row_count))
    while center_count > _MAX_FIRST_CENTERS:
        center_count //= _CENTER_GROWTH
        stages.append(Stage(center_count, min(_ROWS_PER_CENTER * center_count / row_count, 1.0)))
    return stages[::-1]


class CostModel(NamedTuple):
    """The costs of the steps of one problem in one stage."""

    row_count: float
    center_count: float
    kernel_cost: float

    def estimate_pass_cycles(self, is_first: bool = False) -> float:
        value_count = self.row_count * self.center_count
        cached_count = min(value_count, CACHE_BYTES / 4) if value_count <= CACHE_BYTES else 0
        value_cost = self.kernel_cost * (_TILED_COST_FRACTION if cached_count < value_count else 1)
        cycles = value_count * _PRODUCT_COST + (value_count - cached_count) * value_cost
        return cycles + is_first * cached_count * (value_cost + _CACHING_COST)

    @property
    def _hessian_row_cycles(self) -> float:
        """Includes the two products of a duality gap."""
        product_cost = (self.center_count / 2 + 300) * _MULTIPLY_ADD_COST
        return self.center_count * (product_cost + 3 * self.kernel_cost)

    @property
    def hessian_size(self) -> int:
        """The rows in the Hessian's sample. Those beyond a minimum cost about 1.5 passes."""
        size = (
            1.2 * self.center_count + 1.5 * self.estimate_pass_cycles() / self._hessian_row_cycles
        )
        return int(max(size, _MIN_HESSIAN_ROWS))

    def estimate_hessian_cycles(self) -> float:
        """Includes the centers' kernel matrix, and the factorization of both."""
        square_cost = self.center_count / 2 * _MULTIPLY_ADD_COST + 50
        row_count = min(self.hessian_size, self.row_count)
        cycles = row_count * self._hessian_row_cycles + self.center_count**2 * square_cost
        return cycles + _STAGE_OVERHEAD_COST

    def estimate_passes_cycles(self) -> float:
        """A larger sample for the Hessian, relative to the centers, leaves fewer passes."""
        later_count = 1.5 + 8 * self.center_count / self.hessian_size
        return self.estimate_pass_cycles(is_first=True) + later_count * self.estimate_pass_cycles()


def estimate_fit_cycles(
    stages: list[Stage], row_count: int, center_fraction: float, kernel_cost: float
) -> float:
    """Return the cost of a problem that has `row_count` rows and that fraction of the centers."""
    cycles = 0.0
    for stage in stages:
        model = CostModel(
            row_count * stage.row_fraction, stage.center_count * center_fraction, kernel_cost
        )
        cycles += model.estimate_passes_cycles()
        if stage.center_count < stages[-1].center_count or stage is stages[-1]:
            cycles += model.estimate_hessian_cycles()
    return cycles


def estimate_fit_bytes(row_count: int, center_count: int) -> int:
    """Return the memory of the cached kernel values and of the square matrices of one fit."""
    center_count = min(center_count, row_count)
    cache_bytes = min(8 * row_count * center_count, CACHE_BYTES)
    return cache_bytes + _BYTES_PER_CENTER_PAIR * center_count**2
