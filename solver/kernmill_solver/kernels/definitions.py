"""The kernel types, and the table of kernels that solvers and models share.

Every kernel is k(x, z) = sign · profile(metric(x, z)), where the pairwise metric is a sum with one
term per column. The metric is the expensive part, so kernels with the same `PairwiseTerm` share it.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from kernmill_solver.common.types import Matrix


class PairwiseMetric(IntEnum):
    """A function of two rows. Model files store the values, so new members go at the end."""

    SQUARED_EUCLIDEAN = 0  # Σ (x − z)²
    MANHATTAN = 1  # Σ |x − z|
    CHI2 = 2  # Σ (x − z)² / (x + z)
    DOT = 3  # Σ x·z
    INTERSECTION = 4  # Σ min(x, z)
    PRECOMPUTED = 5  # an entry of a Gram matrix

    @cached_property
    def is_distance(self) -> bool:
        """Whether the metric is non-negative, and 0 between equal rows."""
        return self.name in ("SQUARED_EUCLIDEAN", "MANHATTAN", "CHI2")

    @cached_property
    def is_translation_invariant(self) -> bool:
        """Whether metric(x + c, z + c) = metric(x, z)."""
        return self.name in ("SQUARED_EUCLIDEAN", "MANHATTAN")

    @cached_property
    def has_separable_translation(self) -> bool:
        """Whether translating both rows adds only a term in x and a term in z."""
        return self.name in ("DOT", "INTERSECTION")

    @cached_property
    def is_quadratic(self) -> bool:
        """Whether metric(c·x, c·z) is c²·metric(x, z). For other formulas it is c·metric(x, z)."""
        return self.name in ("SQUARED_EUCLIDEAN", "DOT")

    @cached_property
    def is_piecewise_linear(self) -> bool:
        """Whether each column's term is linear in x on either side of z."""
        return self.name in ("MANHATTAN", "INTERSECTION")


class Profile(IntEnum):
    """A function of a metric t. Model files store the values, so new members go at the end."""

    IDENTITY = 0  # t
    SQRT = 1  # √t
    EXP = 2  # exp(−gamma·t)
    SQRT_EXP = 3  # exp(−gamma·√t)
    POLYNOMIAL = 4  # (gamma·t + coef0)^degree

    @cached_property
    def is_exponential(self) -> bool:
        """Whether the profile decays at the rate `gamma`, which must then be positive."""
        return self.name in ("EXP", "SQRT_EXP")

    @cached_property
    def uses_sqrt(self) -> bool:
        """Whether the profile is a function of √t."""
        return self.name in ("SQRT", "SQRT_EXP")

    def supports_metric(self, metric: PairwiseMetric) -> bool:
        """Return whether a model may apply this profile to `metric`."""
        if self.uses_sqrt:
            return metric is PairwiseMetric.SQUARED_EUCLIDEAN
        if self is Profile.POLYNOMIAL:
            return metric is PairwiseMetric.DOT
        return metric.is_distance or not self.is_exponential


def _to_code(member: IntEnum) -> Any:
    return np.int64(member)


# The members as int64 codes, for record arrays and compiled code. Numba would compile a function
# again for each enum or literal argument type.
SQUARED_EUCLIDEAN = _to_code(PairwiseMetric.SQUARED_EUCLIDEAN)
MANHATTAN = _to_code(PairwiseMetric.MANHATTAN)
CHI2 = _to_code(PairwiseMetric.CHI2)
DOT = _to_code(PairwiseMetric.DOT)
INTERSECTION = _to_code(PairwiseMetric.INTERSECTION)
PRECOMPUTED = _to_code(PairwiseMetric.PRECOMPUTED)
IDENTITY = _to_code(Profile.IDENTITY)
SQRT = _to_code(Profile.SQRT)
EXP = _to_code(Profile.EXP)
SQRT_EXP = _to_code(Profile.SQRT_EXP)
POLYNOMIAL = _to_code(Profile.POLYNOMIAL)

# The members' properties, to be indexed by an array of codes.
IS_PIECEWISE_LINEAR = np.array([member.is_piecewise_linear for member in PairwiseMetric])
IS_EXPONENTIAL = np.array([member.is_exponential for member in Profile])
USES_SQRT = np.array([member.uses_sqrt for member in Profile])


class KernelDefinition(NamedTuple):
    """A kernel type, k(x, z) = sign · profile(metric(x, z)).

    Attributes
    ----------
    parameters : tuple of str
        The hyperparameters that a job spec may set for this type.
    requires_non_negative : bool
        Whether training rejects negative feature values.
    """

    metric: PairwiseMetric
    profile: Profile
    sign: float = 1.0
    parameters: tuple[str, ...] = ()
    requires_non_negative: bool = False

    @property
    def is_additive(self) -> bool:
        """Whether the kernel is a sum of piecewise linear functions of one column."""
        return self.metric.is_piecewise_linear and self.profile is Profile.IDENTITY


KERNEL_DEFINITIONS = {
    "stump": KernelDefinition(PairwiseMetric.MANHATTAN, Profile.IDENTITY, sign=-1.0),
    "perceptron": KernelDefinition(PairwiseMetric.SQUARED_EUCLIDEAN, Profile.SQRT, sign=-1.0),
    "histogram_intersection": KernelDefinition(PairwiseMetric.INTERSECTION, Profile.IDENTITY),
    "laplacian": KernelDefinition(PairwiseMetric.MANHATTAN, Profile.EXP, parameters=("gamma",)),
    "generalized_laplacian": KernelDefinition(
        PairwiseMetric.MANHATTAN,
        Profile.EXP,
        parameters=("gamma", "power"),
        requires_non_negative=True,
    ),
    "exponential": KernelDefinition(
        PairwiseMetric.SQUARED_EUCLIDEAN, Profile.SQRT_EXP, parameters=("gamma",)
    ),
    "gaussian": KernelDefinition(
        PairwiseMetric.SQUARED_EUCLIDEAN, Profile.EXP, parameters=("gamma",)
    ),
    "chi2": KernelDefinition(
        PairwiseMetric.CHI2, Profile.EXP, parameters=("gamma",), requires_non_negative=True
    ),
    "linear": KernelDefinition(PairwiseMetric.DOT, Profile.IDENTITY),
    "polynomial": KernelDefinition(
        PairwiseMetric.DOT, Profile.POLYNOMIAL, parameters=("gamma", "degree", "coef0")
    ),
    "precomputed": KernelDefinition(PairwiseMetric.PRECOMPUTED, Profile.IDENTITY),
}


@dataclass(slots=True)
class PairwiseTerm:
    """A pairwise metric on a subset of the columns.

    Attributes
    ----------
    metric : PairwiseMetric
        An integer code is converted, and an unknown one raises ValueError.
    columns : ndarray of shape (n_columns,)
    power : float or None
        If set, values are clipped at 0 and raised to this power first.
    allows_centering : bool
        Whether translating the data changes the kernel only by terms in x alone and in z alone.
        Those cancel if the coefficients sum to zero, so the data can be centered for precision.
    scales : ndarray of shape (n_columns,) or None
        If set, each column's term in the metric is multiplied by its positive scale.
    """

    metric: PairwiseMetric
    columns: np.ndarray
    power: float | None = None
    allows_centering: bool = False
    scales: np.ndarray | None = None

    def __post_init__(self) -> None:
        if type(self.metric) is not PairwiseMetric:
            self.metric = PairwiseMetric(self.metric)

    @property
    def is_distance(self) -> bool:
        return self.metric.is_distance

    def is_centered(self, zero_sum: bool) -> bool:
        """Return whether the origin is subtracted from both rows before the metric is applied."""
        return self.metric.is_translation_invariant or (zero_sum and self.allows_centering)

    @property
    def key(self) -> tuple[object, ...]:
        """A hashable value that is equal for equal terms."""
        scales = None if self.scales is None else self.scales.tobytes()
        return self.metric, self.power, self.allows_centering, self.columns.tobytes(), scales

    @property
    def value_factors(self) -> np.ndarray:
        """The factors for both rows' values, after `power`, that are equivalent to `scales`."""
        if self.scales is None:
            return np.ones(len(self.columns))
        return np.sqrt(self.scales) if self.metric.is_quadratic else self.scales

    def scale_values(self, values: Matrix) -> Matrix:
        """Multiply `values` of shape (n_rows, n_columns) by `value_factors`."""
        if self.scales is None:
            return values
        if isinstance(values, np.ndarray):
            return values * self.value_factors
        return sparse.csr_array(values @ sparse.diags_array(self.value_factors))

    def select_columns(self, mask: np.ndarray) -> Self:
        """Return the term on `columns[mask]`."""
        scales = None if self.scales is None else self.scales[mask]
        return replace(self, columns=self.columns[mask], scales=scales)


TERM_DTYPE = np.dtype(
    [
        ("source", np.int64),  # index into `KernelTable.pairwise_terms`
        ("profile", np.int64),
        ("degree", np.int64),
        ("gamma", np.float64),
        ("coef0", np.float64),
        ("weight", np.float64),
        ("output", np.int64),  # the column of a result to which the kernel is added
    ]
)
"""One kernel, weight · profile(pairwise term). Model files store the fields under these names."""


class KernelTable(NamedTuple):
    """A list of kernels with resolved parameters.

    Attributes
    ----------
    pairwise_terms : list of PairwiseTerm
    terms : ndarray of shape (n_kernels,) and dtype TERM_DTYPE
        A kernel's weight is its sign times its fixed weight over its normalization divisor, or 0
        if it is constant.
    """

    pairwise_terms: list[PairwiseTerm]
    terms: np.ndarray

    @staticmethod
    def from_pairwise_terms(
        pairwise_terms: list[PairwiseTerm], weights: np.ndarray | float
    ) -> "KernelTable":
        """Build one kernel with the identity profile per pairwise term."""
        terms = np.zeros(len(pairwise_terms), TERM_DTYPE)
        terms["source"] = np.arange(len(pairwise_terms))
        terms["weight"] = weights
        return KernelTable(pairwise_terms, terms)

    @property
    def is_active(self) -> np.ndarray:
        """The mask of the kernels with a non-zero weight."""
        return self.terms["weight"] != 0

    @property
    def is_additive(self) -> bool:
        """Whether every active kernel is a sum of piecewise linear functions of one column."""
        terms = self.terms[self.is_active]
        return bool((terms["profile"] == IDENTITY).all()) and all(
            self.pairwise_terms[index].metric.is_piecewise_linear for index in terms["source"]
        )

    def take(self, indices: np.ndarray) -> "KernelTable":
        """Return the table of the kernels at `indices`."""
        return KernelTable(self.pairwise_terms, self.terms[indices])

    def validate_profiles(self) -> None:
        """Raise ValueError if a profile code is unknown. Compiled code does not check them."""
        for code in set(self.terms["profile"].tolist()):
            Profile(code)


def as_matrix(data: Matrix) -> Matrix:
    """Convert `data` to writable C-ordered float64 or canonical CSR, as compiled code expects."""
    if isinstance(data, np.ndarray):
        flags = data.flags
        if data.dtype == np.float64 and flags.c_contiguous and flags.writeable:
            return data
        return np.array(data, np.float64, order="C")
    matrix = sparse.csr_array(data, dtype=np.float64)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix
