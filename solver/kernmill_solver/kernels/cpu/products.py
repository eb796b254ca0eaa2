"""Runs the compiled loops in chunks, on threads, with a cancellation check between chunks."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from kernmill_solver.common.threads import count_free_threads, map_in_parallel
from kernmill_solver.kernels.cpu.metrics import PackedRows, Panel, pack_panel
from kernmill_solver.kernels.cpu.planner import CombinedKernel
from kernmill_solver.kernels.cpu.series import SeriesFamily, add_series_values, build_series
from kernmill_solver.kernels.cpu.tiles import fill_tiles, multiply_tiles
from kernmill_solver.kernels.operator import CancellationCheck

_MIN_CHUNK_COST, _MAX_CHUNK_COST = 4e5, 2e8
_MAX_PANEL_SIZE = 4096
_MAX_UNSHUFFLED_SOURCES = 1024
_MAX_CONCURRENT_PANELS = 4
_BUFFER_ROWS = 64


def run_in_chunks(
    task: Callable[[slice], None],
    item_count: int,
    item_cost: float,
    check_cancelled: CancellationCheck,
) -> None:
    """Call `task` on slices that cover `range(item_count)`, in parallel if the work is large."""
    total_cost = item_count * item_cost
    if total_cost < _MIN_CHUNK_COST:
        task(slice(0, item_count))
        return
    thread_count = count_free_threads()
    # Several chunks per thread balance unequal items and threads that start late.
    balanced_count = min(4 * thread_count - 3, total_cost / _MIN_CHUNK_COST)
    chunk_count = math.ceil(max(total_cost / _MAX_CHUNK_COST, balanced_count))
    chunk_count = -(-chunk_count // thread_count) * thread_count
    chunk_size = -(-item_count // (4 * chunk_count)) * 4

    def run_chunk(start: int) -> None:
        check_cancelled()
        task(slice(start, start + chunk_size))

    map_in_parallel(run_chunk, range(0, item_count, chunk_size))


def select_panel_size(rows: PackedRows) -> int:
    """Return the number of sources to pack into one panel."""
    size = 2**23 // max(1, rows.dense.shape[1]) // 256 * 256
    return int(min(_MAX_PANEL_SIZE, max(256, size)))


def pad_with_zeros(values: np.ndarray, size: int, dtype: type) -> np.ndarray:
    padded: np.ndarray = np.zeros(size, dtype)
    padded[: len(values)] = values
    return padded


def iter_panels(
    rows: PackedRows, sources: np.ndarray, beta: np.ndarray, panel_size: int
) -> Iterator[tuple[slice, Panel, np.ndarray]]:
    """Yield each slice of `sources`, its panel and its padded `beta`, packing a few in parallel."""

    def pack_slice(start: int) -> tuple[slice, Panel, np.ndarray]:
        span = slice(start, start + panel_size)
        panel = pack_panel(rows, sources[span])
        return span, panel, pad_with_zeros(beta[span], panel.width, rows.dense.dtype.type)

    starts = range(0, len(sources), panel_size)
    batch_size = min(count_free_threads(), _MAX_CONCURRENT_PANELS)
    for first in range(0, len(starts), batch_size):
        yield from map_in_parallel(pack_slice, starts[first : first + batch_size])


def add_panel_products(
    kernel: CombinedKernel,
    rows: PackedRows,
    targets: np.ndarray,
    panel: Panel,
    beta: np.ndarray,
    out: np.ndarray,
    check_cancelled: CancellationCheck,
) -> None:
    """Run `multiply_tiles` in parallel."""

    def multiply_chunk(span: slice) -> None:
        multiply_tiles(rows, targets[span], panel, kernel.plan, beta, out[span])

    run_in_chunks(multiply_chunk, len(targets), kernel.cost * panel.width, check_cancelled)


def draw_summation_order(count: int) -> np.ndarray:
    """Return a fixed permutation. Rows sorted by class have partial sums too large for float32."""
    return np.random.default_rng(0).permutation(count)


def add_tiled_products(
    kernel: CombinedKernel,
    sources: np.ndarray,
    beta: np.ndarray,
    targets: np.ndarray,
    out: np.ndarray,
    check_cancelled: CancellationCheck,
) -> None:
    """Add K[targets][:, sources] @ beta to `out`, for indices into the planner's rows."""
    rows = kernel.planner.rows
    if len(sources) > _MAX_UNSHUFFLED_SOURCES:
        order = draw_summation_order(len(sources))
        sources, beta = sources[order], beta[order]
    for _, panel, panel_beta in iter_panels(rows, sources, beta, select_panel_size(rows)):
        add_panel_products(kernel, rows, targets, panel, panel_beta, out, check_cancelled)


def add_series_products(
    family: SeriesFamily,
    terms: np.ndarray,
    sources: np.ndarray,
    beta: np.ndarray,
    targets: np.ndarray,
    out: np.ndarray,
    check_cancelled: CancellationCheck,
) -> None:
    """Add the products of the kernels in `family` to `out`, by series expansion."""
    series = build_series(family, terms, sources, beta, out.shape[1] == 1)
    cost = 0.2 * len(family.group_indices) * float(series.orders.sum())
    run_in_chunks(
        lambda span: add_series_values(series, targets[span], out[span]),
        len(out),
        cost,
        check_cancelled,
    )


def fill_kernel_rows(
    kernel: CombinedKernel,
    rows: PackedRows,
    targets: np.ndarray,
    panel: Panel,
    out: np.ndarray,
    check_cancelled: CancellationCheck,
) -> None:
    """Run `fill_tiles` in parallel."""
    rows_per_target = kernel.plan.output_count

    def fill_chunk(span: slice) -> None:
        kernel_rows = out[span.start * rows_per_target : span.stop * rows_per_target]
        fill_tiles(rows, targets[span], panel, kernel.plan, kernel_rows)

    run_in_chunks(fill_chunk, len(targets), kernel.cost * panel.width, check_cancelled)


def fill_cross_block(
    kernel: CombinedKernel,
    targets: np.ndarray,
    sources: np.ndarray,
    out: np.ndarray,
    check_cancelled: CancellationCheck,
) -> None:
    """Set `out`, which needs no padding, to K[targets][:, sources] in parallel."""
    rows = kernel.planner.rows
    panel_size = select_panel_size(rows)
    for first in range(0, len(sources), panel_size):
        panel = pack_panel(rows, sources[first : first + panel_size])
        columns = out[:, first : first + panel_size]

        def fill_chunk(span: slice, panel: Panel = panel, columns: np.ndarray = columns) -> None:
            chunk, out_rows = targets[span], columns[span]
            buffer = np.empty((min(_BUFFER_ROWS, len(chunk)), panel.width), rows.dense.dtype)
            for start in range(0, len(chunk), _BUFFER_ROWS):
                batch = chunk[start : start + _BUFFER_ROWS]
                fill_tiles(rows, batch, panel, kernel.plan, buffer[: len(batch)])
                out_rows[start : start + len(batch)] = buffer[: len(batch), : columns.shape[1]]

        run_in_chunks(fill_chunk, len(targets), kernel.cost * panel.width, check_cancelled)
