"""The CPU implementations of `CrossKernel`."""

import numpy as np

from kernmill_solver.common.threads import map_in_parallel
from kernmill_solver.kernels.cpu.metrics import Panel
from kernmill_solver.kernels.cpu.planner import CombinedKernel
from kernmill_solver.kernels.cpu.tiles import fill_tiles
from kernmill_solver.kernels.cross_kernel import CrossKernel, RowTransform
from kernmill_solver.kernels.operator import CancellationCheck, KernelOperator

CHUNK_ROWS = 16_384
"""The number of targets whose columns `SplitCrossKernel` sorts at a time."""


class TiledCrossKernel(CrossKernel):
    """Evaluates `kernel` between its planner's rows `targets` and the sources of one `panel`."""

    def __init__(
        self,
        kernel: CombinedKernel,
        targets: np.ndarray,
        panel: Panel,
        check_cancelled: CancellationCheck,
        cache_bytes: int,
    ) -> None:
        super().__init__(
            lambda span, out: fill_tiles(
                kernel.planner.rows, targets[span], panel, kernel.plan, out
            ),
            (len(targets), len(panel.sources)),
            panel.width,
            kernel.planner.dtype,
            check_cancelled,
            cache_bytes,
        )


class SplitCrossKernel(TiledCrossKernel):
    """Leaves the groups in `is_structured` to structured products, which need no kernel values.

    `structured` is the operator of those groups, on all of the planner's rows.
    """

    def __init__(
        self,
        kernel: CombinedKernel,
        targets: np.ndarray,
        panel: Panel,
        check_cancelled: CancellationCheck,
        cache_bytes: int,
        is_structured: np.ndarray,
        structured: KernelOperator,
    ) -> None:
        super().__init__(kernel, targets, panel, check_cancelled, 0)
        self._targets, self._sources, self._structured = targets, panel.sources, structured
        remainder, self._chunks = kernel.drop_groups(is_structured), {}
        for start in range(0, len(targets), CHUNK_ROWS):
            rows = targets[start : start + CHUNK_ROWS]
            budget = cache_bytes * len(rows) // len(targets)
            self._chunks[start] = TiledCrossKernel(remainder, rows, panel, check_cancelled, budget)

    def multiply_chained(self, beta: np.ndarray, transform: RowTransform) -> np.ndarray:
        def multiply_chunk(start: int) -> np.ndarray:
            rows = np.concatenate((self._sources, self._targets[start : start + CHUNK_ROWS]))
            operator = self._structured.select_rows(rows)
            sources, targets = np.arange(len(beta)), np.arange(len(beta), len(rows))
            values = operator.multiply(beta, sources, targets)

            def transform_sum(span: slice, products: np.ndarray) -> np.ndarray:
                shifted_span = slice(start + span.start, start + span.stop)
                values[span] = transform(shifted_span, values[span] + products)
                return values[span]

            total = self._chunks[start].multiply_chained(beta, transform_sum)
            return total + operator.multiply(values, targets, sources)

        return sum(map_in_parallel(multiply_chunk, self._chunks), np.zeros(len(beta)))
