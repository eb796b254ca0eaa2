"""API keys. Only their hashes are stored."""

import hashlib
import os
import secrets
import tempfile
from contextlib import suppress
from typing import Literal, NamedTuple

from sqlalchemy import Connection, Engine, RowMapping

from kernmill_app.core.errors import SetupError, Unauthorized
from kernmill_app.core.settings import Settings
from kernmill_app.store.db import notifications
from kernmill_app.store.db.clock import Now
from kernmill_app.store.db.engine import connect_for_reading
from kernmill_app.store.db.schema import keys
from kernmill_app.store.repositories.queries import find_row, generate_id, get_row

Role = Literal["predict", "train", "admin"]


class Caller(NamedTuple):
    """The id, name and role of the API key that authenticated a request."""

    id: str
    name: str
    role: Role


ADMIN_CALLER = Caller("admin", "admin", "admin")


def generate_secret() -> str:
    return f"km_{secrets.token_urlsafe(32)}"


def hash_secret(secret: str) -> str:
    # Keys are 256 random bits, so a slow password hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


def resolve_admin_key(settings: Settings) -> str:
    """Return `settings.admin_key`, or else the key in `data_dir`, generated on first use."""
    if settings.admin_key is not None:
        return settings.admin_key.get_secret_value().strip()
    path = settings.data_dir / "admin.key"
    if not path.exists():
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=settings.data_dir) as file:  # Mode 0600.
            print(generate_secret(), file=file, flush=True)
            with suppress(FileExistsError):  # Another process has created the key.
                os.link(file.name, path)
    secret = path.read_text().strip()
    if not secret:
        raise SetupError(f"{path} is empty. Delete it to generate a new admin key.")
    return secret


def create_key(engine: Engine, name: str, role: Role) -> tuple[RowMapping, str]:
    """Create an API key, and return its row and its secret."""
    secret = generate_secret()
    statement = keys.insert().values(
        id=generate_id("key"), name=name, role=role, digest=hash_secret(secret), created_at=Now()
    )
    with engine.begin() as connection:
        return connection.execute(statement.returning(keys)).mappings().one(), secret


def get_key(engine: Engine, key_id: str) -> RowMapping:
    with connect_for_reading(engine) as connection:
        return get_row(connection, keys.c.id, key_id, "key")


def find_caller(engine: Engine, secret: str) -> Caller | None:
    with connect_for_reading(engine) as connection:
        row = find_row(connection, keys.c.digest, hash_secret(secret))
    return None if row is None else Caller(row["id"], row["name"], row["role"])


def is_revoked(connection: Connection, key_id: str) -> bool:
    """After `invalidate_caches(connection)`, the result is valid until the transaction ends."""
    return key_id != ADMIN_CALLER.id and find_row(connection, keys.c.id, key_id) is None


def check_not_revoked(connection: Connection, key_id: str) -> None:
    if is_revoked(connection, key_id):
        raise Unauthorized("This API key has been revoked.", "invalid_key")


def revoke_key(engine: Engine, key_id: str) -> None:
    with engine.begin() as connection:
        notifications.invalidate_caches(connection)
        get_row(connection, keys.c.id, key_id, "key")
        connection.execute(keys.delete().where(keys.c.id == key_id))
