"""The subtasks of unfinished jobs, in the table `parts`: their holders and their results.

A claim on a subtask only prevents duplicate work, so it has no lease of its own. It is valid for
as long as its holder's lease on the job is.
"""

from typing import Any

from sqlalchemy import (
    ColumnElement,
    Engine,
    Executable,
    Text,
    bindparam,
    cast,
    exists,
    func,
    select,
    union,
)
from sqlalchemy.dialects import postgresql, sqlite

from kernmill_app.jobs.helper_workers import IS_HELPER_ACTIVE, HelperLease
from kernmill_app.jobs.lifecycle import ACTIVE_STATUSES, Attempt
from kernmill_app.store.db.engine import connect_for_reading
from kernmill_app.store.db.schema import assistants, jobs, parts

# The prefix is needed because SQLAlchemy reserves column names for its own bind parameters.
_PARAMETERS = {
    column.name: bindparam(f"param_{column.name}", type_=column.type) for column in parts.c
}
_IS_REQUESTED = (parts.c.job == _PARAMETERS["job"]) & (parts.c.name == _PARAMETERS["name"])
_IS_UNFINISHED = parts.c.result.is_(None)


def _is_holder_active(holder: ColumnElement[str]) -> ColumnElement[bool]:
    """`holder` is a helper's lease id, or the coordinator's claim number as text."""
    is_helper = (
        exists().where(assistants.c.id == holder, IS_HELPER_ACTIVE).correlate_except(assistants)
    )
    is_coordinator = cast(jobs.c.claims, Text) == holder
    is_running = (jobs.c.id == _PARAMETERS["job"]) & (jobs.c.status == "running")
    return exists().where(is_running, is_coordinator | is_helper).correlate_except(jobs)


def _build_upsert(dialect: Any, can_overwrite: ColumnElement[bool]) -> Executable:
    row = select(*_PARAMETERS.values()).where(_is_holder_active(_PARAMETERS["holder"]))
    insert = dialect.insert(parts).from_select(list(_PARAMETERS), row)
    changes = {name: insert.excluded[name] for name in ("holder", "spent", "result")}
    upsert = insert.on_conflict_do_update(
        index_elements=["job", "name"], set_=changes, where=can_overwrite
    )
    return upsert.returning(parts.c.name)


_IS_ABANDONED = _IS_UNFINISHED & (parts.c.holder == bindparam("param_previous_holder", type_=Text))
_UPSERTS_BY_DIALECT = {
    name: (_build_upsert(dialect, _IS_ABANDONED), _build_upsert(dialect, _IS_UNFINISHED))
    for name, dialect in (("postgresql", postgresql), ("sqlite", sqlite))
}
_SELECT_STATE = select(parts.c.result, parts.c.holder, _is_holder_active(parts.c.holder)).where(
    _IS_REQUESTED
)
_DELETE_CLAIM = parts.delete().where(
    _IS_REQUESTED, _IS_UNFINISHED, parts.c.holder == _PARAMETERS["holder"]
)


class SubtaskRepository:
    """One worker's access to one job's subtasks.

    Parameters
    ----------
    engine : Engine
    lease : Attempt or HelperLease
        The worker's lease on the job. Once it has expired, nothing can be claimed or stored.
    """

    def __init__(self, engine: Engine, lease: Attempt | HelperLease) -> None:
        self._engine = engine
        if isinstance(lease, HelperLease):
            self._job_id, self._holder = lease.attempt.job_id, lease.id
        else:
            self._job_id, self._holder = lease.job_id, str(lease.claim_number)
        self._upsert_claim, self._upsert_result = _UPSERTS_BY_DIALECT[engine.dialect.name]

    def try_claim(self, name: str) -> tuple[bytes | None, bool]:
        """Return the subtask's result or None, and whether this worker has now claimed it."""
        state = self._execute_statement(_SELECT_STATE, name)
        result, holder, is_holder_active = state or (None, None, False)
        if result is not None or (is_holder_active and holder != self._holder):
            return result, False
        row = self._execute_statement(self._upsert_claim, name, previous_holder=holder)
        return None, row is not None

    def get_result(self, name: str) -> bytes | None:
        state = self._execute_statement(_SELECT_STATE, name)
        return None if state is None else state.result

    def put_result(self, name: str, result: bytes, elapsed_seconds: float) -> bool:
        """Store `result`. Return False if the subtask already has one, or the lease has expired."""
        row = self._execute_statement(
            self._upsert_result, name, result=result, spent=elapsed_seconds
        )
        return row is not None

    def release_claim(self, name: str) -> None:
        self._execute_statement(_DELETE_CLAIM, name)

    def get_elapsed_seconds(self) -> float | None:
        """Return the job's run time when its last result was stored, or None if it has none."""
        query = select(func.max(parts.c.spent)).where(parts.c.job == self._job_id)
        with connect_for_reading(self._engine) as connection:
            return connection.scalar(query)

    def _execute_statement(self, statement: Executable, name: str, **values: Any) -> Any:
        row = dict.fromkeys(_PARAMETERS)
        row.update(job=self._job_id, name=name, holder=self._holder, **values)
        parameters = {f"param_{column}": value for column, value in row.items()}
        # Writes need a transaction, which sets the isolation level and `synchronous_commit`.
        with (
            connect_for_reading(self._engine)
            if statement.is_select
            else self._engine.begin() as connection
        ):
            result = connection.execute(statement, parameters)
            return result.first() if result.returns_rows else None


def delete_stale_rows(engine: Engine) -> None:
    """Delete the subtasks and helper leases of jobs that have ended."""
    owners = union(select(parts.c.job), select(assistants.c.job)).subquery()
    is_active = exists().where(jobs.c.status.in_(ACTIVE_STATUSES), jobs.c.id == owners.c.job)
    with engine.begin() as connection:
        # Reading first avoids SQLite's write lock when there is nothing to delete.
        ended_job_ids = list(connection.scalars(select(owners.c.job).where(~is_active)))
        if ended_job_ids:
            for table in (parts, assistants):
                connection.execute(table.delete().where(table.c.job.in_(ended_job_ids)))
