"""Progress reports, cancellation, the deadline, and stall detection."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from kernmill_solver.common.progress import Progress, ProgressCallback
from kernmill_solver.optimize.solution import SolverSettings

_MIN_REPEAT_SECONDS = 0.01

StopCallback = Callable[[float, float], bool]
"""Called with (objective, absolute gap) between iterations. Returning True stops the solver."""


class SolverMonitor:
    """Connects one solve to its deadline and to the caller's progress `callback`."""

    def __init__(self, settings: SolverSettings, callback: ProgressCallback | None) -> None:
        self._settings, self._callback = settings, callback
        self._progress = Progress("solving", 0.0)
        self._next_call_time = 0.0

    def check_cancelled(self) -> None:
        """Call the callback, which cancels by raising. Unchanged progress is rate-limited."""
        if self._callback is None:
            return
        now = time.monotonic()
        if now >= self._next_call_time:
            self._next_call_time = now + _MIN_REPEAT_SECONDS
            self._callback(self._progress)

    def is_timed_out(self) -> bool:
        """Check for cancellation, and return whether the deadline has passed."""
        self.check_cancelled()
        return self._settings.deadline is not None and time.monotonic() > self._settings.deadline

    def report_progress(self, objective: float, relative_gap: float) -> None:
        """Set the progress that the next `check_cancelled` passes to the callback."""
        if self._callback is not None:
            log_gap = math.log(min(max(relative_gap, 1e-16), 1))
            fraction = min(log_gap / math.log(min(self._settings.tolerance, 0.5)), 1.0)
            fraction = max(fraction, self._progress.fraction)
            self._progress = Progress("solving", fraction, objective, relative_gap)
            self._next_call_time = 0.0

    def report_fraction(self, fraction: float) -> None:
        """Set the progress of a solver that can estimate it better than from its gap."""
        self._progress = replace(self._progress, fraction=max(fraction, self._progress.fraction))


class StallDetector:
    """Detects that neither the gap nor the objective has improved for `max_iterations` calls."""

    def __init__(self, max_iterations: int) -> None:
        self._max_iterations = self._remaining = max_iterations
        self._gap, self._objective = math.inf, -math.inf

    def is_stalled(self, gap: float, objective: float) -> bool:
        if gap < 0.95 * self._gap or objective - self._objective > 1e-7 * abs(objective):
            self._gap, self._objective = min(gap, self._gap), objective
            self._remaining = self._max_iterations
        self._remaining -= 1
        return self._remaining < 0
