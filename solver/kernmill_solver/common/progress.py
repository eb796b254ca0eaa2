"""Progress reports and cancellation of long-running work."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Progress:
    """A progress report. `fraction` is in [0, 1]."""

    stage: str
    fraction: float
    objective: float | None = None
    duality_gap: float | None = None
    leaderboard: list[dict[str, Any]] | None = None
    remaining_seconds: float | None = None


ProgressCallback = Callable[[Progress], None]
"""A progress callback. It must be fast and thread-safe, and cancels the work by raising."""


class RemainingTimeEstimator:
    """Extrapolates the geometric mean of the overall and the recent rate of progress.

    Stages advance at different rates. The overall rate alone misses a slow last stage, and the rate
    during the second half of the elapsed time alone overreacts to a slow step.

    Parameters
    ----------
    deadline : float or None
        The value of `time.monotonic()` at which the time limit ends the job.
    """

    SAMPLE_INTERVAL_SECONDS = 0.5

    def __init__(self, deadline: float | None) -> None:
        self._deadline = math.inf if deadline is None else deadline
        self._start_time = time.monotonic()
        self._samples = deque([(self._start_time, 0.0)])
        self._remaining_seconds: float | None = None
        self._lock = threading.Lock()

    def estimate_seconds(self, fraction: float) -> float | None:
        """Record `fraction` and return the seconds left, or None while the rate is unknown or 0."""
        with self._lock:
            now, samples = time.monotonic(), self._samples
            if now - samples[-1][0] < self.SAMPLE_INTERVAL_SECONDS:
                return self._remaining_seconds
            samples.append((now, fraction))
            while samples[1][0] <= (self._start_time + now) / 2:
                samples.popleft()
            window_start_time, window_start_fraction = samples[0]
            recent_rate = (fraction - window_start_fraction) / (now - window_start_time)
            self._remaining_seconds = None
            if recent_rate > 0:
                rate = math.sqrt(recent_rate * fraction / (now - self._start_time))
                seconds = min((1 - fraction) / rate, self._deadline - now)
                self._remaining_seconds = round(max(seconds, 0.0), 1)
            return self._remaining_seconds


class GapTrace:
    """The convergence curve of the final fit: `points` are (elapsed seconds, duality gap)."""

    MAX_POINTS = 60

    def __init__(self) -> None:
        self.points: list[tuple[float, float]] = []
        self._start_time: float | None = None

    def record_progress(self, progress: Progress) -> None:
        if progress.stage != "fit":
            return
        now, gap = time.monotonic(), progress.duality_gap
        if self._start_time is None:
            self._start_time = now
        if gap is None or not math.isfinite(gap) or (self.points and self.points[-1][1] == gap):
            return
        # Copy on write, because another thread may be serializing the previous list.
        points = [*self.points, (round(now - self._start_time, 6), gap)]
        if len(points) > self.MAX_POINTS:
            # Drop the interior point whose neighbors are closest in time.
            interior = range(1, len(points) - 1)
            del points[min(interior, key=lambda i: points[i + 1][0] - points[i - 1][0])]
        self.points = points
