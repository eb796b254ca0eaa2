"""The choice between the exact fit and Nyström centers."""

import numpy as np

from kernmill_solver.spec import SMOOTH_LOSSES, LossName
from kernmill_solver.training_data.resolved_job import ResolvedJob


def select_center_count(job: ResolvedJob, loss: LossName) -> int | None:
    """Return the number of centers of a default job's model, or None for the exact fit."""
    n_rows, config = len(job.data.targets), job.config
    if job.spec.centers is not None:
        return None if job.spec.centers == "all" else job.spec.centers
    problem_rows = n_rows
    if job.data.targets.n_classes > 2:
        problem_rows = np.sort(np.bincount(job.data.targets.values))[-2:].sum()
    if problem_rows <= config.max_exact_rows or loss not in SMOOTH_LOSSES:
        return None
    return int(np.clip(config.center_cells // n_rows, config.min_centers, config.max_centers))
