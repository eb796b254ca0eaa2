"""Run jobs while random faults are injected, then check that none was lost or duplicated.

python -m tests.faults.soak [--jobs 200] [--setup embedded production] [--seed 0]
"""

import argparse
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx

from kernmill_app.store.db import schema
from tests.faults import faults
from tests.faults.cluster import run_cluster
from tests.faults.reference_jobs import ReferenceJobs
from tests.servers import START_TIMEOUT_SECONDS, expect_status, wait_until

JOBS_PER_ROUND = 5
FAULTS_PER_ROUND = (1, 2)
ALLOWED_ERROR_CODES = ("worker_lost", "out_of_memory")
_TABLES = (schema.jobs, schema.models, schema.datasets)


def list_applicable_faults(cluster):
    names = [
        "kill_worker",
        "kill_trainer",
        "kill_worker_and_trainer",
        "terminate_worker_and_trainer",
        "kill_api",
        "suspend_worker",
        "suspend_trainer",
        "suspend_worker_and_trainer",
        "limit_trainer_memory",
        "truncate_upload",
        "run_concurrent_migrations",
    ]
    names += ["stop_redis", "stop_postgres"] if cluster.redis else []
    return names + (["fill_disk"] if cluster.disk else [])


def submit_with_retry(cluster, spec, idempotency_key):
    """Post `spec` until it is accepted. Only transport errors, 503 and 507 are retried."""

    def try_submit():
        with suppress(httpx.TransportError):
            response = cluster.http.post(
                "/v1/jobs", json=spec, headers={"Idempotency-Key": idempotency_key}
            )
            if response.status_code not in (503, 507):
                return expect_status(response, 202)["id"]
        time.sleep(0.2)

    return wait_until(try_submit, START_TIMEOUT_SECONDS)


def inject_faults(cluster, names, rng):
    """The faults overlap, and may last longer than a lease."""
    workers = cluster.list_workers()
    # These come last, since the others need the API or the disk in order to begin.
    final_faults = ("kill_api", "fill_disk", "stop_postgres")
    names = sorted(names, key=lambda name: name in final_faults)
    with ExitStack() as stack:
        for name in names:
            time.sleep(rng.uniform(0, 0.5))
            stack.enter_context(getattr(faults, name)(cluster, rng.choice(workers)))
        time.sleep(rng.uniform(0, 2 * cluster.settings["lease_seconds"]))
    cluster.wait_until_ready()


def run_soak(cluster, reference_jobs, job_count, seed):
    """Return the count of each injected fault, and of each job outcome."""
    rng, fault_counts, futures, pending_faults = random.Random(seed), Counter(), [], []
    initial_ids = {table: set(_list_ids(cluster, table)) for table in _TABLES}

    def submit_after_delay(spec, idempotency_key, delay_seconds):
        time.sleep(delay_seconds)
        return submit_with_retry(cluster, spec, idempotency_key)

    with ThreadPoolExecutor(JOBS_PER_ROUND) as pool:
        for round_start in range(0, job_count, JOBS_PER_ROUND):
            # A large job starts each round, and small ones arrive as the faults do.
            for index in range(round_start, min(round_start + JOBS_PER_ROUND, job_count)):
                spec, delay_seconds = reference_jobs.large_spec, 0
                if index > round_start:
                    spec, delay_seconds = reference_jobs.small_spec, rng.random()
                key = f"soak-{seed}-{index}"
                futures.append(pool.submit(submit_after_delay, spec, key, delay_seconds))
            futures[round_start].result()
            if not pending_faults:
                pending_faults = list_applicable_faults(cluster)
                rng.shuffle(pending_faults)
            count = rng.choice(FAULTS_PER_ROUND)
            names, pending_faults = pending_faults[:count], pending_faults[count:]
            inject_faults(cluster, names, rng)
            fault_counts.update(names)
    job_ids = [future.result() for future in futures]
    return fault_counts, verify_outcomes(cluster, reference_jobs, job_ids, initial_ids)


def _list_ids(cluster, table):
    return [row.id for row in cluster.fetch_rows(table.select().with_only_columns(table.c.id))]


def verify_outcomes(cluster, reference_jobs, job_ids, initial_ids):
    jobs = list(map(cluster.wait_for_job, job_ids))
    for job in jobs:
        if job["status"] == "failed":
            assert job["error"]["code"] in ALLOWED_ERROR_CODES and job["model"] is None, job
        else:
            reference_jobs.assert_succeeded(job)
    new_ids = [sorted(set(_list_ids(cluster, table)) - initial_ids[table]) for table in _TABLES]
    assert new_ids == [sorted(job_ids), sorted(job["model"] for job in jobs if job["model"]), []]
    wait_until(lambda: not cluster.fetch_rows(schema.parts.select()))
    return Counter(
        job["error"]["code"] if job["error"] else f"succeeded on attempt {job['attempts']}"
        for job in jobs
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=200)
    setups = ["embedded", "production"]
    parser.add_argument("--setup", nargs="+", choices=setups, default=setups)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for setup in options.setup:
        with run_cluster(setup) as cluster:
            try:
                fault_counts, outcomes = run_soak(
                    cluster, ReferenceJobs(cluster), options.jobs, options.seed
                )
            except BaseException:
                print(cluster.log.read_text()[-200_000:])
                raise
        print(f"{setup}: {options.jobs} jobs, none lost and none duplicated")
        for title, counts in (("Faults", fault_counts), ("Outcomes", outcomes)):
            print(f"  {title}:", ", ".join(f"{name} × {n}" for name, n in sorted(counts.items())))
        if cluster.disk is None:
            print("  The disk was never full: only root can mount a small one.")


if __name__ == "__main__":
    main()
