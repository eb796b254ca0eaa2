"""Aliases, which are names that point at models, and the history of their moves."""

import re
from typing import Literal

from sqlalchemy import Connection, Engine, RowMapping, func, select

from kernmill_app.core.errors import Conflict, NotFound
from kernmill_app.store.db import notifications
from kernmill_app.store.db.clock import Now
from kernmill_app.store.db.engine import connect_for_reading
from kernmill_app.store.db.schema import alias_moves, aliases, jobs
from kernmill_app.store.db.schema import models as models_table
from kernmill_app.store.repositories import keys, models
from kernmill_app.store.repositories.queries import (
    Page,
    PageRequest,
    fetch_page,
    find_row,
    generate_id,
    get_row,
)
from kernmill_solver.common.errors import InputError

AliasAction = Literal["set", "promote", "rollback", "delete"]
_NAME_PATTERN = re.compile(
    rf"(?!{models.ID_PREFIX}_[0-9a-f]{{24}}$)[A-Za-z0-9][A-Za-z0-9._-]{{0,127}}"
)


def check_alias_name(name: str, field: str | None = None) -> None:
    if not _NAME_PATTERN.fullmatch(name):
        raise InputError(
            f"{name[:200]!r} cannot be an alias. Use up to 128 letters, digits, dots, dashes and "
            "underscores, starting with a letter or digit, that do not form a model id.",
            "invalid_alias",
            field,
        )


def find_alias(engine: Engine, name: str) -> RowMapping | None:
    with connect_for_reading(engine) as connection:
        return find_row(connection, aliases.c.name, name)


def get_with_rollback_target(engine: Engine, name: str) -> tuple[RowMapping, str | None]:
    """Return the alias, and the id of the model that a rollback would serve, if there is one."""
    with connect_for_reading(engine) as connection:
        alias = get_row(connection, aliases.c.name, name, "alias")
        restored_move = _find_move_to_restore(connection, alias)
    return alias, restored_move["model"] if restored_move else None


def get_last_move_id(engine: Engine, name: str) -> str | None:
    """Return the id of the alias's latest move, which may be its deletion."""
    with connect_for_reading(engine) as connection:
        return _select_last_move_id(connection, name)


def list_moves(engine: Engine, name: str, page_request: PageRequest) -> Page:
    """Return one page of an alias's moves, newest first. They remain after it is deleted."""
    if not _NAME_PATTERN.fullmatch(name):
        raise NotFound("alias", name)
    query = select(alias_moves).where(alias_moves.c.alias == name)
    moves = fetch_page(engine, query, alias_moves.c.id, page_request)
    if not moves.items and page_request.cursor is None:
        raise NotFound("alias", name)
    return moves


def set_alias(
    engine: Engine,
    name: str,
    model_name: str,
    expected_model_id: str | None,
    key_name: str,
    key_id: str | None = None,
) -> RowMapping:
    """Move or create an alias, if it points at `expected_model_id` ("" if it must not exist)."""
    check_alias_name(name)
    with engine.begin() as connection:
        alias = _lock_alias_for_key(connection, name, key_id)
        model_id = models.resolve_name(connection, model_name)["id"]
        _check_current_model(name, alias, expected_model_id)
        if alias is None or alias["model"] != model_id:
            undo_move_id = alias["move"] if alias else None
            _record_move(connection, name, alias, "set", model_id, undo_move_id, key_name)
        return get_row(connection, aliases.c.name, name, "alias")


def lock_alias(connection: Connection, name: str) -> RowMapping | None:
    """Return the alias, and block moves, model deletions and key revocations until the commit."""
    notifications.invalidate_caches(connection)
    return find_row(connection, aliases.c.name, name)


def is_job_superseded(
    connection: Connection, name: str, job_id: str, submission_move_id: str | None
) -> bool:
    """Return whether any move after `submission_move_id` is not an older job's promotion."""
    submitted_at = connection.scalar(select(jobs.c.created_at).where(jobs.c.id == job_id))
    later_moves = (
        select(alias_moves.c.job, jobs.c.created_at)
        .outerjoin_from(alias_moves, jobs, jobs.c.id == alias_moves.c.job)
        .where(alias_moves.c.alias == name)
    )
    if submission_move_id is not None:
        later_moves = later_moves.where(alias_moves.c.id > submission_move_id)
    # `created_at` is by the database's clock. For a deleted job, only the time in its id remains.
    return any(
        other_job_id is None or (created_at or submitted_at, other_job_id) > (submitted_at, job_id)
        for other_job_id, created_at in connection.execute(later_moves).all()
    )


def promote_model(
    connection: Connection, name: str, model_id: str, key_name: str, job_id: str
) -> None:
    """Move an alias for a job, in a transaction that has called `lock_alias`."""
    alias = find_row(connection, aliases.c.name, name)
    undo_move_id = alias["move"] if alias else None
    _record_move(connection, name, alias, "promote", model_id, undo_move_id, key_name, job_id)


def roll_back_alias(
    engine: Engine,
    name: str,
    expected_model_id: str | None,
    expected_target_id: str | None,
    caller: keys.Caller,
) -> RowMapping:
    """Restore the latest earlier model that still exists.

    With both expected ids, repeating the alias's latest rollback succeeds and changes nothing.
    """
    with engine.begin() as connection:
        alias = _lock_alias_for_key(connection, name, caller.id)
        if alias is None:
            raise NotFound("alias", name)
        last_move = get_row(connection, alias_moves.c.id, alias["move"], "move")
        requested_move = ("rollback", expected_model_id, expected_target_id)
        if (last_move["action"], last_move["previous"], last_move["model"]) == requested_move:
            return alias
        _check_current_model(name, alias, expected_model_id)
        restored_move = _find_move_to_restore(connection, alias)
        if restored_move is None:
            raise Conflict(
                f"Alias {name!r} has no earlier model, or its earlier models have been deleted.",
                "nothing_to_roll_back",
            )
        target_id, undo_move_id = restored_move["model"], restored_move["undo"]
        if expected_target_id not in (None, target_id):
            raise Conflict(
                f"A rollback of alias {name!r} would serve {target_id}, which is not "
                "`expected_target`. Read the alias again before rolling it back.",
                "alias_moved",
            )
        _record_move(connection, name, alias, "rollback", target_id, undo_move_id, caller.name)
        return get_row(connection, aliases.c.name, name, "alias")


def delete_alias(engine: Engine, name: str, caller: keys.Caller) -> None:
    with engine.begin() as connection:
        alias = _lock_alias_for_key(connection, name, caller.id)
        if alias is None:
            raise NotFound("alias", name)
        _record_move(connection, name, alias, "delete", None, None, caller.name)


def _lock_alias_for_key(connection: Connection, name: str, key_id: str | None) -> RowMapping | None:
    """Check the key again under the lock, since the API process may have it cached."""
    alias = lock_alias(connection, name)
    if key_id is not None:
        keys.check_not_revoked(connection, key_id)
    return alias


def _find_move_to_restore(connection: Connection, alias: RowMapping) -> RowMapping | None:
    """Follow the undo chain to the first move whose model exists and is not the current one."""
    move = get_row(connection, alias_moves.c.id, alias["move"], "move")
    while move["undo"] is not None:
        move = get_row(connection, alias_moves.c.id, move["undo"], "move")
        existing_id = select(models_table.c.id).where(models_table.c.id == move["model"])
        if connection.scalar(existing_id) not in (None, alias["model"]):
            return move
    return None


def _check_current_model(
    name: str, alias: RowMapping | None, expected_model_id: str | None
) -> None:
    current_model_id = alias["model"] if alias else ""
    if expected_model_id not in (None, current_model_id):
        raise Conflict(
            f"Alias {name!r} points at {current_model_id or 'nothing'}, not at "
            f"{expected_model_id or 'nothing'}. Read it again before moving it.",
            "alias_moved",
        )


def _select_last_move_id(connection: Connection, name: str) -> str | None:
    return connection.scalar(select(func.max(alias_moves.c.id)).where(alias_moves.c.alias == name))


def _record_move(
    connection: Connection,
    name: str,
    alias: RowMapping | None,
    action: AliasAction,
    model_id: str | None,
    undo_move_id: str | None,
    key_name: str,
    job_id: str | None = None,
) -> None:
    """Append a move to the history, and point the alias at `model_id`, or delete it for None."""
    move_id = generate_id("move", after=_select_last_move_id(connection, name))
    connection.execute(
        alias_moves.insert().values(
            id=move_id,
            alias=name,
            action=action,
            model=model_id,
            previous=alias["model"] if alias else None,
            undo=undo_move_id,
            by=key_name,
            job=job_id,
            created_at=Now(),
        )
    )
    connection.execute(aliases.delete().where(aliases.c.name == name))
    if model_id is not None:
        connection.execute(
            aliases.insert().values(name=name, model=model_id, move=move_id, updated_at=Now())
        )
