"""The interface through which solvers use a kernel matrix without storing it."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol, Self

import numpy as np

from kernmill_solver.kernels.cross_kernel import CrossKernel

CancellationCheck = Callable[[], None]
"""Called between chunks of work, possibly from several threads. It cancels by raising."""


def skip_cancellation_check() -> None:
    """The `CancellationCheck` of work that cannot be cancelled."""


def _split_range(count: int, size: int = 512) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


class ProductBasis(Protocol):
    """A basis from which the product Kₖβ of every kernel follows linearly.

    The trivial basis has one element per kernel. Kernels that share a lookup table need fewer.
    """

    size: int

    def project_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return c of shape (size,) such that `basis_products @ c` is Σₖ weightsₖ·Kₖβ."""

    def to_kernel_products(self, basis_products: np.ndarray) -> np.ndarray:
        """Convert products of shape (n_rows, size) to shape (n_rows, n_kernels)."""


class KernelOperator(ABC):
    """The matrix K = Σₖ weightsₖ·Kₖ on a subset of the training rows.

    Methods take and return NumPy arrays, and identify rows by their position in the operator, from
    0 to `len(operator) - 1`. In float32, entries may be offset by one constant, which preserves the
    precision of nearly flat kernels and cancels in products with vectors that sum to zero.

    Attributes
    ----------
    dtype : type
        The precision of kernel values. Products are accumulated in float64.
    check_cancelled : CancellationCheck
    """

    dtype: type
    check_cancelled: CancellationCheck

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of rows."""

    @property
    @abstractmethod
    def cost(self) -> float:
        """The approximate cost of one entry of K, in CPU cycles."""

    @property
    @abstractmethod
    def fits_float32(self) -> bool:
        """Whether the data is in range for float32, and rounding it changes no kernel visibly."""

    @property
    @abstractmethod
    def basis(self) -> ProductBasis:
        """The basis of `multiply_basis`."""

    @abstractmethod
    def with_weights(self, weights: np.ndarray, *, use_tables: bool = True) -> Self:
        """Return the operator with `weights` of shape (n_kernels,), on the same rows.

        Pass `use_tables=False` if only a few entries are needed, to skip building lookup tables.
        """

    @abstractmethod
    def with_kernel_of(self, other: Self) -> Self:
        """Return the operator with the weights and dtype of `other`, on the same rows.

        Problems that share weights call `with_weights` once and this method once each.
        """

    @abstractmethod
    def select_rows(self, positions: np.ndarray) -> Self:
        """Return the operator of the submatrix K[positions][:, positions]."""

    @abstractmethod
    def compute_diagonal(self) -> np.ndarray:
        """Return the diagonal of K, of shape (n_rows,), without the float32 offset."""

    @abstractmethod
    def compute_block(self, positions: np.ndarray, *, up_to_centering: bool = False) -> np.ndarray:
        """Return K[positions][:, positions].

        With `up_to_centering`, the result may differ by uᵢ + uⱼ for any vector u, which is
        sometimes cheaper and leaves βᵀKβ unchanged if Σβ = 0.
        """

    def compute_cross_block(
        self, targets: np.ndarray, sources: np.ndarray, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Compute the rectangular block K[targets][:, sources].

        Parameters
        ----------
        targets, sources : ndarray of positions
        out : ndarray of shape (n_targets, n_sources), optional
            Is overwritten and returned. It may have any strides and floating-point dtype. The
            default is a new C-ordered array of `dtype`.
        """
        if out is None:
            out = np.empty((len(targets), len(sources)), self.dtype)
        for row_span, column_span in itertools.product(
            _split_range(len(targets)), _split_range(len(sources))
        ):
            rows, columns = targets[row_span], sources[column_span]
            block = self.compute_block(np.concatenate((rows, columns)))
            out[row_span, column_span] = block[: len(rows), len(rows) :]
        return out

    @abstractmethod
    def multiply(
        self, beta: np.ndarray, sources: np.ndarray | None = None, targets: np.ndarray | None = None
    ) -> np.ndarray:
        """Compute K[targets][:, sources] @ beta.

        Parameters
        ----------
        beta : ndarray of shape (n_sources,)
        sources, targets : ndarray of distinct positions, optional
            The default is all rows.

        Returns
        -------
        ndarray of shape (n_targets,)
        """

    @abstractmethod
    def multiply_basis(
        self,
        beta: np.ndarray,
        sources: np.ndarray | None = None,
        targets: np.ndarray | None = None,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        """Compute `multiply` for every element of `basis`, ignoring the weights.

        The result has shape (n_targets, basis.size), and is added to `out` if that is provided.
        """

    def compute_quadratic_forms(self, beta: np.ndarray) -> np.ndarray:
        """Return βᵀKₖβ for every kernel, of shape (n_kernels,), in bounded memory."""
        basis, support = self.basis, beta.nonzero()[0]
        operator, beta = self.select_rows(support), beta[support]
        positions, totals = np.arange(len(operator)), np.zeros(basis.size)
        chunk_size = max(16, 2**24 // max(1, basis.size))
        for start in range(0, len(operator), chunk_size):
            chunk = positions[start : start + chunk_size]
            totals += beta[chunk] @ operator.multiply_basis(beta, positions, chunk)
        return basis.to_kernel_products(totals[None])[0]

    def create_cross_kernel(
        self,
        targets: np.ndarray,
        sources: np.ndarray,
        check_cancelled: CancellationCheck,
        cache_bytes: int = 0,
    ) -> CrossKernel:
        """Return K[targets][:, sources] for repeated products, if it is too large to store."""
        return CrossKernel(
            lambda span, out: self.compute_cross_block(targets[span], sources, out),
            (len(targets), len(sources)),
            len(sources),
            self.dtype,
            check_cancelled,
            cache_bytes,
        )
