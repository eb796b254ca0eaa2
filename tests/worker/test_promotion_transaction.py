"""The gate and its transaction, with orderings and errors that a live worker cannot reproduce."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from sqlalchemy.exc import OperationalError

from kernmill_app.core.errors import NotFound, Unauthorized
from kernmill_app.jobs import lifecycle
from kernmill_app.store.db import notifications, schema
from kernmill_app.store.repositories import aliases, keys, models
from kernmill_solver.pipeline.train import train_model
from kernmill_solver.readers import read_columns
from kernmill_solver.spec import PromoteSpec, parse_spec
from kernmill_worker.trainer import promotion
from tests.examples import GAUSSIAN_FIT_SPEC, make_rings

PROMOTE = PromoteSpec(alias="live", dataset="holdout")


def load_table(dataset_id):
    X, y = make_rings(300, seed=["training", "holdout"].index(dataset_id))
    return read_columns({"a": X[:, 0], "b": X[:, 1], "y": y})


def fit_rings_model(columns):
    kernels = [{"type": "gaussian", "columns": columns}]
    spec = {"dataset": "training", "target": "y", **GAUSSIAN_FIT_SPEC, "kernels": kernels}
    return train_model(parse_spec(spec), load_table)


class GatedJob:
    """A job that is submitted on construction, and whose steps the test calls."""

    def __init__(self, engine, columns="all", key_id=keys.ADMIN_CALLER.id):
        self.engine, self.model = engine, fit_rings_model(columns)
        self.row = lifecycle.create_job(
            engine,
            [],
            {"name": "gated"},
            spec={},
            key_id=key_id,
            key_name="ci",
            time_limit=1,
            alias_move=aliases.get_last_move_id(engine, "live"),
        )

    def run_gate(self, load_table=load_table):
        self.pending_promotion = promotion.run_gate(self.engine, PROMOTE, self.model, load_table)
        return self

    def store_model(self):
        with models.store_model(self.engine, self.model, {}) as (connection, self.model_id):
            return promotion.apply_gate_result(
                connection, self.pending_promotion, self.row, self.model_id
            )


def get_served_model_id(engine):
    return aliases.find_alias(engine, "live")["model"]


@pytest.mark.parametrize("is_newer_better", [True, False])
def test_newer_job_is_compared_again_after_older_job_commits(engine, is_newer_better):
    columns = [["a"], "all"] if is_newer_better else ["all", ["a"]]
    older, newer = (GatedJob(engine, job_columns).run_gate() for job_columns in columns)
    assert older.store_model()["promoted"]
    gate = newer.store_model()
    assert (gate["current_model"], gate["promoted"]) == (older.model_id, is_newer_better)
    assert get_served_model_id(engine) == (newer if is_newer_better else older).model_id


@pytest.mark.parametrize("is_newer_job_deleted", [False, True])
def test_older_job_does_not_overwrite_promotion_of_newer_job(engine, is_newer_job_deleted):
    older, newer = GatedJob(engine), GatedJob(engine, ["a"])
    assert newer.run_gate().store_model()["promoted"]
    if is_newer_job_deleted:
        lifecycle.cancel_job(engine, newer.row["id"])
        lifecycle.delete_job(engine, newer.row["id"])
    gate = older.run_gate().store_model()
    assert (gate["verdict"], gate["promoted"]) == ("better", False)
    assert get_served_model_id(engine) == newer.model_id


def test_job_does_not_overwrite_later_rollback_or_deletion(engine):
    first = GatedJob(engine, ["a"])
    first.run_gate().store_model()
    older, newer = GatedJob(engine), GatedJob(engine)
    assert older.run_gate().store_model()["promoted"]
    aliases.roll_back_alias(engine, "live", None, None, keys.ADMIN_CALLER)
    gate = newer.run_gate().store_model()
    assert (gate["verdict"], gate["promoted"]) == ("better", False)

    before_deletion = GatedJob(engine)
    aliases.delete_alias(engine, "live", keys.ADMIN_CALLER)
    assert not before_deletion.run_gate().store_model()["promoted"]
    assert GatedJob(engine).run_gate().store_model()["promoted"]


@pytest.mark.parametrize(
    "error", [NotFound("dataset", "holdout"), MemoryError(), OSError(), ZeroDivisionError()]
)
def test_model_is_stored_when_gate_raises(engine, error):
    def raise_error(dataset_id):
        raise error

    job = GatedJob(engine).run_gate(raise_error)
    gate = job.store_model()
    assert (gate["verdict"], gate["promoted"]) == ("inconclusive", False)
    assert (
        models.load_model(engine, models.get_model(engine, job.model_id)).task == "classification"
    )


def test_model_is_stored_when_current_model_is_corrupt(engine):
    current = GatedJob(engine, ["a"])
    current.run_gate().store_model()
    with engine.begin() as connection:
        connection.execute(schema.chunks.update().values(data=b"corrupt", unpacked=1000))
    job = GatedJob(engine).run_gate()
    assert not job.store_model()["promoted"]
    assert (
        models.load_model(engine, models.get_model(engine, job.model_id)).task == "classification"
    )


def test_gate_is_run_again_after_storage_outage(engine):
    errors = [OperationalError("SELECT", None, Exception("connection lost"))]

    def load_after_outage(dataset_id):
        if errors:
            raise errors.pop()
        return load_table(dataset_id)

    assert GatedJob(engine).run_gate(load_after_outage).store_model()["promoted"]


def test_uncommitted_revocation_blocks_and_then_stops_promotion(engine):
    key, _ = keys.create_key(engine, "ci", "train")
    job = GatedJob(engine, key_id=key["id"]).run_gate()
    with ThreadPoolExecutor(1) as pool:
        with engine.begin() as connection:
            notifications.invalidate_caches(connection)
            connection.execute(schema.keys.delete())
            future = pool.submit(job.store_model)
            assert wait([future], timeout=0.3).not_done
        assert "revoked" in future.result()["reason"]
    with pytest.raises(Unauthorized):
        aliases.set_alias(engine, "live", job.model_id, None, "ci", key["id"])
    assert aliases.find_alias(engine, "live") is None
