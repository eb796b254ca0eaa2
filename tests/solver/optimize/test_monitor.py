from types import SimpleNamespace

from kernmill_solver.optimize import monitor
from kernmill_solver.optimize.solution import SolverSettings


def test_callback_receives_every_report_and_rate_limited_repeats(monkeypatch):
    now, objectives = [5.0], []
    monkeypatch.setattr(monitor, "time", SimpleNamespace(monotonic=lambda: now[0]))
    solver_monitor = monitor.SolverMonitor(
        SolverSettings(), lambda progress: objectives.append(progress.objective)
    )
    for objective in (1.0, 2.0):
        solver_monitor.report_progress(objective, 0.1)
        for _ in range(3):
            solver_monitor.check_cancelled()
    assert objectives == [1.0, 2.0]
    now[0] += 0.1
    solver_monitor.check_cancelled()
    assert objectives == [1.0, 2.0, 2.0]
