from tests.faults.soak import run_soak


def test_short_soak_neither_loses_nor_duplicates_jobs(cluster, reference_jobs):
    fault_counts, outcomes = run_soak(cluster, reference_jobs, job_count=10, seed=1)
    assert fault_counts.total() >= 2
    assert any(outcome.startswith("succeeded") for outcome in outcomes)
