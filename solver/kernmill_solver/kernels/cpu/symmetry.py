"""Products and square blocks that exploit k(x, z) = k(z, x) to compute each pair once."""

from typing import Any

import numpy as np

from kernmill_solver.common.threads import map_in_parallel
from kernmill_solver.jit.decorators import compile_cached
from kernmill_solver.kernels.cpu.metrics import Panel, pack_panel
from kernmill_solver.kernels.cpu.planner import CombinedKernel
from kernmill_solver.kernels.cpu.products import (
    add_panel_products,
    add_tiled_products,
    draw_summation_order,
    fill_kernel_rows,
    iter_panels,
    run_in_chunks,
    select_panel_size,
)
from kernmill_solver.kernels.cpu.tiles import fill_tiles
from kernmill_solver.kernels.operator import CancellationCheck

_MIN_KERNEL_COST = 5.0  # cheaper kernel values are as fast to recompute as to reuse
_MIN_PRODUCT_ROWS = 3000
_PANEL_SIZE, _CHUNK_ROWS, _BLOCK_ROWS = 1536, 256, 32  # each divides the previous one
_BAND_ROWS, _TRANSPOSE_ROWS = 32, 16


def is_symmetric_product_faster(kernel: CombinedKernel, row_count: int) -> bool:
    return (
        kernel.cost > _MIN_KERNEL_COST
        and kernel.plan.output_count == 1
        and row_count > _MIN_PRODUCT_ROWS
    )


def add_symmetric_products(
    kernel: CombinedKernel,
    sources: np.ndarray,
    beta: np.ndarray,
    targets: np.ndarray,
    out: np.ndarray,
    check_cancelled: CancellationCheck,
) -> None:
    """Like `add_tiled_products`, for one output and many rows that are both source and target."""
    intersection = np.intersect1d(sources, targets, return_indices=True)
    order = draw_summation_order(len(intersection[0]))
    shared, source_positions, target_positions = (array[order] for array in intersection)
    products = _multiply_square(kernel, shared, beta[source_positions], check_cancelled)
    other_sources, other_beta = (
        np.delete(sources, source_positions),
        np.delete(beta, source_positions),
    )
    add_tiled_products(kernel, other_sources, other_beta, shared, products, check_cancelled)
    out[target_positions] += products
    other_positions = np.delete(np.arange(len(targets)), target_positions)
    products = out[other_positions]
    add_tiled_products(kernel, sources, beta, targets[other_positions], products, check_cancelled)
    out[other_positions] = products


def _multiply_square(
    kernel: CombinedKernel,
    indices: np.ndarray,
    beta: np.ndarray,
    check_cancelled: CancellationCheck,
) -> np.ndarray:
    """Return K[indices][:, indices] @ beta, computing each off-diagonal block once."""
    rows, out = kernel.planner.rows, np.zeros((len(indices), 1))
    has_inverted_index = rows.sparse_width > 0 and not rows.is_binary  # faster on wide panels
    panel_size = min(select_panel_size(rows), _PANEL_SIZE * (2 if has_inverted_index else 1))
    beta = beta.astype(kernel.planner.dtype)
    for span, panel, panel_beta in iter_panels(rows, indices, beta, panel_size):

        def multiply_both_ways(
            start: int, panel: Panel = panel, panel_beta: np.ndarray = panel_beta
        ) -> np.ndarray:
            """Add the panel's product to a chunk of earlier rows, and return the transposed one."""
            check_cancelled()
            block = np.empty((_BLOCK_ROWS, panel.width), beta.dtype)
            transposed_product = np.zeros(panel.width)
            for first in range(start, start + _CHUNK_ROWS, _BLOCK_ROWS):
                block_span = slice(first, first + _BLOCK_ROWS)
                fill_tiles(rows, indices[block_span], panel, kernel.plan, block)
                out[block_span, 0] += block @ panel_beta
                transposed_product += beta[block_span] @ block
            return transposed_product[: len(panel.sources)]

        add_panel_products(
            kernel, rows, indices[span], panel, panel_beta, out[span], check_cancelled
        )
        out[span, 0] += sum(map_in_parallel(multiply_both_ways, range(0, span.start, _CHUNK_ROWS)))
    return out


def fill_square_block(
    kernel: CombinedKernel, panel: Panel, out: np.ndarray, check_cancelled: CancellationCheck
) -> None:
    """Set `out` to the Gram matrix of the panel's sources."""
    rows, indices = kernel.planner.rows, panel.sources
    if kernel.cost < _MIN_KERNEL_COST or len(indices) <= 2 * _BAND_ROWS:
        fill_kernel_rows(kernel, rows, indices, panel, out, check_cancelled)
        return

    def fill_lower_band(band: slice) -> None:
        check_cancelled()
        truncated_panel = panel._replace(sources=indices[: band.stop])
        fill_tiles(rows, indices[band], truncated_panel, kernel.plan, out[band])

    bands = [slice(start, start + _BAND_ROWS) for start in range(0, len(indices), _BAND_ROWS)]
    map_in_parallel(fill_lower_band, bands[::-1])
    run_in_chunks(
        lambda span: _copy_lower_triangle(out, span.start, span.stop),
        len(out),
        len(out) / 2,
        check_cancelled,
    )


@compile_cached
def _copy_lower_triangle(matrix: np.ndarray, row_start: int, row_stop: int) -> None:
    """Copy the entries below the diagonal in a range of rows to their transposed positions."""
    for start in range(row_start, min(row_stop, len(matrix)), _TRANSPOSE_ROWS):
        stop = min(start + _TRANSPOSE_ROWS, row_stop, len(matrix))
        for column in range(np.uint64(stop)):
            first_row: Any = max(start, np.int64(column) + 1)
            for row in range(np.uint64(first_row), np.uint64(stop)):
                matrix[column, row] = matrix[row, column]


def compute_square_block(
    kernel: CombinedKernel, indices: np.ndarray, check_cancelled: CancellationCheck
) -> np.ndarray:
    """Return the Gram matrix of the planner's rows at `indices`, with padding columns."""
    panel = pack_panel(kernel.planner.rows, indices)
    block = np.empty((len(indices), panel.width), kernel.planner.dtype)
    fill_square_block(kernel, panel, block, check_cancelled)
    return block
