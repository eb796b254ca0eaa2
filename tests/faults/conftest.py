from functools import cache, partial

import pytest

from kernmill_app.store.db import schema
from tests.conftest import yield_server_or_skip
from tests.examples import cancel_job, wait_until_running
from tests.faults.cluster import run_cluster
from tests.faults.reference_jobs import ReferenceJobs

_get_reference_jobs = cache(ReferenceJobs)


@pytest.fixture(scope="package")
def embedded_cluster(request):
    yield from yield_server_or_skip(request, partial(run_cluster, "embedded"))


@pytest.fixture(scope="package")
def production_cluster(request):
    yield from yield_server_or_skip(request, partial(run_cluster, "production"))


@pytest.fixture(params=["embedded", "production"])
def cluster(request):
    """Each set-up in turn, with all processes running and no active job."""
    cluster = request.getfixturevalue(f"{request.param}_cluster")
    cluster.wait_until_ready()
    log_offset = len(cluster.log.read_text())
    yield cluster
    print(cluster.log.read_text()[log_offset:])  # Shown if the test failed.
    for job in cluster.fetch_rows(schema.jobs.select().where(schema.jobs.c.finished_at.is_(None))):
        cancel_job(cluster, job.id)


@pytest.fixture
def reference_jobs(cluster):
    return _get_reference_jobs(cluster)


@pytest.fixture
def running_job_id(cluster, reference_jobs):
    job_id = cluster.submit(reference_jobs.long_running_spec)
    wait_until_running(cluster, job_id)
    return job_id
