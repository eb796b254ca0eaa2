"""The progress range, deadline and result store of one step of a job."""

import time
from dataclasses import dataclass, replace
from typing import Any

from kernmill_solver.common.progress import Progress, ProgressCallback, RemainingTimeEstimator
from kernmill_solver.distributed.result_store import ResultStore, hash_inputs


@dataclass(frozen=True)
class ExecutionContext:
    """An immutable context that each step of a job narrows and passes to its substeps.

    Parameters
    ----------
    monitor : callable, optional
        Receives progress reports, and cancels the job by raising.
    deadline : float, optional
        A value of `time.monotonic()`.
    stage : {"prepare", "search", "calibrate", "fit", "evaluate"}, optional
        The stage that the API shows. The outermost one applies, so a search inside an evaluation
        reports "evaluate".
    progress_start, progress_end : float
        This step's range within the job's progress, which runs from 0 to 1.
    result_store : ResultStore, optional
        Without one, this process computes all subtasks.
    scope : str
        A hash of the enclosing steps' inputs, which is part of each subtask's name.
    elapsed_seconds : float
        How long the job had run, in any process, before `create_root` was called.
    """

    monitor: ProgressCallback | None = None
    deadline: float | None = None
    stage: str | None = None
    progress_start: float = 0.0
    progress_end: float = 1.0
    result_store: ResultStore | None = None
    scope: str = ""
    elapsed_seconds: float = 0.0

    @staticmethod
    def create_root(
        monitor: ProgressCallback | None,
        time_limit: float | None,
        result_store: ResultStore | None = None,
        elapsed_seconds: float = 0.0,
    ) -> "ExecutionContext":
        """Create the root context of a job that may run for `time_limit` seconds in total."""
        deadline = None if time_limit is None else time.monotonic() + time_limit - elapsed_seconds
        return ExecutionContext(
            None if monitor is None else _MonotonicMonitor(monitor, deadline),
            deadline,
            result_store=result_store,
            elapsed_seconds=elapsed_seconds,
        )

    @property
    def is_expired(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline

    @property
    def shows_leaderboard(self) -> bool:
        """True in the final model's search, and false in the searches inside an evaluation."""
        return self.monitor is not None and self.stage == "search"

    def with_progress(
        self, start: float, end: float, stage: str | None = None
    ) -> "ExecutionContext":
        """Return a context for the fractions `start` to `end` of this one's progress range."""
        return replace(
            self,
            stage=self.stage or stage,
            progress_start=self._to_job_fraction(start),
            progress_end=self._to_job_fraction(end),
        )

    def with_scope(self, *inputs: Any) -> "ExecutionContext":
        """Return a context for subtasks whose results also depend on `inputs`."""
        if self.result_store is None:
            return self
        return replace(self, scope=hash_inputs(self.scope, inputs))

    def with_time_fraction(self, fraction: float) -> "ExecutionContext":
        """Return a context that expires after `fraction` of the remaining time."""
        if self.deadline is None:
            return self
        # The final model's search runs first, so all time from earlier attempts counts against it.
        start = time.monotonic() - (self.elapsed_seconds if self.stage == "search" else 0)
        return replace(self, deadline=start + fraction * (self.deadline - start))

    def report_progress(
        self, fraction: float = 0.0, leaderboard: list[dict[str, Any]] | None = None
    ) -> None:
        """Report that `fraction` of this step is done. Raises if the job was cancelled."""
        if self.monitor is None:
            return
        leaderboard = leaderboard if self.shows_leaderboard else None
        stage = self.stage or "fit"
        self.monitor(Progress(stage, self._to_job_fraction(fraction), leaderboard=leaderboard))

    def make_solver_monitor(self) -> ProgressCallback | None:
        """Return a monitor for one solve. Only the final fit reports its objective and gap."""
        monitor = self.monitor
        if monitor is None:
            return None
        if self.stage != "fit":
            return lambda _: self.report_progress()
        return lambda progress: monitor(
            replace(progress, stage="fit", fraction=self._to_job_fraction(progress.fraction))
        )

    def _to_job_fraction(self, fraction: float) -> float:
        return self.progress_start + fraction * (self.progress_end - self.progress_start)


class _MonotonicMonitor:
    """Forwards reports with a non-decreasing fraction, the time left and the last leaderboard."""

    def __init__(self, monitor: ProgressCallback, deadline: float | None) -> None:
        self._monitor = monitor
        self._estimator = RemainingTimeEstimator(deadline)
        self._fraction = 0.0
        self._leaderboard: list[dict[str, Any]] | None = None

    def __call__(self, progress: Progress) -> None:
        fraction = self._fraction = max(self._fraction, progress.fraction)
        leaderboard = self._leaderboard = progress.leaderboard or self._leaderboard
        # The constructor is faster than `dataclasses.replace`, and this is called often.
        objective, gap = progress.objective, progress.duality_gap
        seconds = self._estimator.estimate_seconds(fraction)
        self._monitor(Progress(progress.stage, fraction, objective, gap, leaderboard, seconds))
