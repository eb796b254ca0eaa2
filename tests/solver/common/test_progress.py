from itertools import count, pairwise

from kernmill_solver.common.progress import GapTrace, Progress, RemainingTimeEstimator


def test_gap_trace_keeps_endpoints_and_even_spacing(monkeypatch):
    monkeypatch.setattr("kernmill_solver.common.progress.time.monotonic", count().__next__)
    trace = GapTrace()
    trace.record_progress(Progress("search", 0.1, 1.0, 5.0))
    for gap in [None, float("inf"), *(1 / step for step in range(1, 1001)), 1 / 1000]:
        trace.record_progress(Progress("fit", 0.5, 1.0, gap))

    assert len(trace.points) == GapTrace.MAX_POINTS
    assert (trace.points[0], trace.points[-1]) == ((2, 1), (1001, 1 / 1000))
    steps = [later - earlier for (earlier, _), (later, _) in pairwise(trace.points)]
    assert max(steps) < 3 * 1000 / GapTrace.MAX_POINTS


def estimate_remaining_seconds(monkeypatch, fractions, deadline=None):
    """Return the estimate after each of `fractions`, which are reported one second apart."""
    monkeypatch.setattr("kernmill_solver.common.progress.time.monotonic", count().__next__)
    return list(map(RemainingTimeEstimator(deadline).estimate_seconds, fractions))


def test_remaining_time_is_exact_at_a_constant_rate_and_ends_at_the_deadline(monkeypatch):
    fractions = [0.25, 0.5, 0.75, 1]
    assert estimate_remaining_seconds(monkeypatch, fractions) == [3, 2, 1, 0]
    assert estimate_remaining_seconds(monkeypatch, fractions, deadline=2.5) == [1.5, 0.5, 0, 0]


def test_remaining_time_averages_both_rates_and_is_none_without_progress(monkeypatch):
    assert estimate_remaining_seconds(monkeypatch, [0.46, 0.5])[-1] == 0.5 / (0.25 * 0.04) ** 0.5
    assert estimate_remaining_seconds(monkeypatch, [0, 0.5, 0.5, 0.5]) == [None, 1.4, 2.4, None]
