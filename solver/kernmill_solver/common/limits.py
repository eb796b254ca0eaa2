"""Size limits of files and jobs. The defaults are the server's."""

from dataclasses import dataclass

from kernmill_solver.common.errors import InputError


@dataclass(frozen=True)
class FileLimits:
    """Limits of one file. `max_bytes` applies after decompression, `max_cells` to dense tables."""

    max_bytes: int = 2 * 1024**3
    max_columns: int = 100_000
    max_sparse_columns: int = 2_000_000
    max_cells: int = 500_000_000
    max_json_bytes: int = 256 * 1024**2
    max_json_depth: int = 64

    def check_bytes(self, size: int) -> None:
        if size > self.max_bytes:
            raise make_too_large_error(
                f"The file holds more than {self.max_bytes:,} bytes once unpacked"
            )

    def check_shape(self, rows: int, columns: int, sparse: bool = False) -> None:
        limit = self.max_sparse_columns if sparse else self.max_columns
        if columns > limit:
            raise make_too_large_error(
                f"The file has {columns:,} columns, and the limit is {limit:,}"
            )
        if not sparse and rows * columns > self.max_cells:
            raise make_too_large_error(f"The file has more than {self.max_cells:,} cells")

    def prepare_unbounded_read(self) -> None:
        """Hook that runs before a native reader that aborts the process when allocation fails."""


def make_too_large_error(reason: str) -> InputError:
    return InputError(f"{reason}. Send fewer rows or columns.", "too_large")


@dataclass(frozen=True)
class JobLimits:
    """The maximum number of classes, kernels and grid candidates in one job."""

    max_classes: int = 256
    max_kernels: int = 1_000_000
    max_grid_size: int = 10_000


MAX_JOB_LIMITS = JobLimits(max_classes=1_000, max_kernels=10_000_000, max_grid_size=1_000_000)
"""The upper bounds of the server's settings, and the limits of the in-process estimators."""
