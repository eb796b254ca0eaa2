"""The values that a search selects, and the result of a search."""

from dataclasses import dataclass, field
from typing import Any

from kernmill_solver.distributed.serialization import register_serializable
from kernmill_solver.spec import (
    JobSpec,
    KernelSpec,
    LossName,
    Normalize,
    has_fixed_weights,
    select_normalization,
)
from kernmill_solver.training_data.loss_selection import MARGIN_LOSS_BY_TASK
from kernmill_solver.training_data.training_set import TrainingSet

MAX_LEADERBOARD_ROWS = 200
_MAX_DESCRIBED_KERNELS = 100


@register_serializable
@dataclass(frozen=True)
class Hyperparameters:
    """Everything that a search may select. Its `repr` is part of the names of subtasks.

    Parameters
    ----------
    kernels : list of KernelSpec
    normalize : {"none", "trace", "variance"}
    p : float
        The norm on the kernel weights.
    C : float
    is_single_kernel : bool
        Whether `kernels` expands to exactly one kernel.
    loss : str or None
        None for a one-class model.
    centers : int or None
        The number of Nyström centers, or None for the exact fit.
    tolerance : float
    """

    kernels: list[KernelSpec]
    normalize: Normalize
    p: float
    C: float
    is_single_kernel: bool
    loss: LossName | None
    centers: int | None
    tolerance: float

    @staticmethod
    def from_kernels(training_set: TrainingSet, kernels: list[KernelSpec]) -> "Hyperparameters":
        """Combine `kernels` with the spec's other values, or their defaults."""
        spec = training_set.spec
        n_kernels = training_set.job.count_kernels(kernels)
        return Hyperparameters(
            kernels,
            select_normalization(spec, kernels, n_kernels),
            spec.p,
            spec.C or 1.0,
            n_kernels == 1,
            spec.loss or MARGIN_LOSS_BY_TASK.get(str(spec.task)),
            None if spec.centers == "all" else spec.centers,
            spec.tolerance,
        )

    @property
    def learns_weights(self) -> bool:
        """Whether multiple kernel learning weights the kernels."""
        return not (self.is_single_kernel or has_fixed_weights(self.kernels))

    def to_json(self) -> dict[str, Any]:
        """Return the fields of a leaderboard row that identify the candidate."""
        kernels = self.kernels[:_MAX_DESCRIBED_KERNELS]
        families = " + ".join(dict.fromkeys(kernel.family for kernel in kernels))
        has_scales = any(kernel.scales for kernel in kernels)
        row = {"kernels": families, "scales": has_scales, "loss": self.loss, "C": self.C}
        if self.is_single_kernel:
            return row | {"gamma": kernels[0].gamma, "p": None}
        if not self.learns_weights:
            return row | {"gamma": None, "p": None}
        gammas = {kernel.gamma for kernel in kernels if isinstance(kernel.gamma, float)}
        common_gamma = gammas.pop() if len(gammas) == 1 else None
        return row | {"gamma": common_gamma, "p": self.p}


@register_serializable
@dataclass(frozen=True)
class SearchResult:
    """The result of a search, or of one of its stages.

    Parameters
    ----------
    best : Hyperparameters
    leaderboard : list of dict
        JSON rows, best first. Empty if nothing was searched.
    timed_out : bool
    finalists : list of Hyperparameters
        The top kernels, each at its best `C`, for the next stage.
    best_single_kernel : Hyperparameters, optional
        The best candidate with one kernel, which is a baseline for a kernel combination.
    """

    best: Hyperparameters
    leaderboard: list[dict[str, Any]] = field(default_factory=list)
    timed_out: bool = False
    finalists: list[Hyperparameters] = field(default_factory=list)
    best_single_kernel: Hyperparameters | None = None


def has_fixed_hyperparameters(spec: JobSpec) -> bool:
    """Return whether `spec` leaves nothing to search."""
    has_kernel_grid = spec.search.gamma or spec.search.p
    has_learned_scales = any(kernel.scales == "learned" for kernel in spec.kernels or [])
    is_specified = (
        spec.kernels and spec.C is not None and not (has_kernel_grid or has_learned_scales)
    )
    return spec.task == "one_class" or bool(is_specified)
