"""A worker that waits for the solver to compile is not reported as missing."""

from concurrent.futures import ThreadPoolExecutor, wait

from kernmill_app.jobs import lifecycle, reconciler
from tests.app.jobs.job_states import create_empty_job
from tests.examples import GAUSSIAN_FIT_SPEC, fetch_job, get_trainer_process, make_rings_csv
from tests.servers import KernmillServer, expect_status


def test_compile_time_does_not_count_toward_stall_timeout(engine, monkeypatch):
    job_id = create_empty_job(engine)
    stall_monitor = reconciler.StallMonitor(engine, timeout_seconds=0)
    monkeypatch.setattr(reconciler, "is_cold", lambda: True)
    for _ in range(3):
        stall_monitor.update_warnings()
    assert lifecycle.get_job(engine, job_id)["warning"] is None
    monkeypatch.setattr(reconciler, "is_cold", lambda: False)
    stall_monitor.update_warnings()
    assert "No worker" in lifecycle.get_job(engine, job_id)["warning"]


def test_failed_compilation_does_not_suppress_warning_indefinitely(engine, monkeypatch):
    job_id = create_empty_job(engine)
    monkeypatch.setattr(reconciler, "is_cold", lambda: True)
    monkeypatch.setattr(reconciler, "MAX_COMPILE_SECONDS", 0)
    stall_monitor = reconciler.StallMonitor(engine, timeout_seconds=0)
    for _ in range(2):
        stall_monitor.update_warnings()
    assert "No worker" in lifecycle.get_job(engine, job_id)["warning"]


class CompilingServer(KernmillServer):
    """Its reconciler sees a cold JIT cache while the file `compiling` exists."""

    script = (
        "import os; from kernmill_app.jobs import reconciler; "
        f"reconciler.is_cold = lambda: os.path.exists('compiling'); {KernmillServer.script}"
    )


def test_jobs_and_importance_requests_wait_for_compiling_worker(tmp_path):
    (tmp_path / "compiling").touch()
    with CompilingServer(tmp_path, lease_seconds=2) as server, ThreadPoolExecutor(1) as pool:
        spec = {"dataset": server.upload(make_rings_csv(60)), "target": "y", **GAUSSIAN_FIT_SPEC}
        route = f"/v1/models/{server.train(spec)}/importance"
        body = {"dataset": server.upload(make_rings_csv(60, seed=1))}
        worker = get_trainer_process(server).parent()
        worker.suspend()  # Like a worker whose trainer is compiling, it claims no job.
        try:
            job_id = server.submit(spec)
            future = pool.submit(server.http.post, route, json=body)
            # Longer than the stall timeout, which is one lease, plus two reconciler intervals.
            assert wait([future], timeout=5).not_done
            assert fetch_job(server, job_id)["warning"] is None
        finally:
            worker.resume()
        expect_status(future.result())
        assert server.wait_for_job(job_id)["status"] == "succeeded"
        assert "No worker" not in server.log.read_text()
