"""Single-use sign-in codes, with which a link opens the dashboard without containing an API key.

A code is stored as a row of `keys` whose digest has a prefix, so that no `Authorization` header
matches it. Redeeming the code atomically replaces that digest with the digest of a new secret.
"""

import secrets

from sqlalchemy import Engine, RowMapping

from kernmill_app.core.errors import Unauthorized
from kernmill_app.store.db.clock import Now
from kernmill_app.store.db.schema import keys as keys_table
from kernmill_app.store.repositories import keys
from kernmill_app.store.repositories.keys import Role
from kernmill_app.store.repositories.queries import generate_id

CODE_TTL_SECONDS = 3600
_DIGEST_PREFIX = "code:"
_IS_EXPIRED = keys_table.c.created_at < Now() - CODE_TTL_SECONDS
_IS_UNREDEEMED = keys_table.c.digest.startswith(_DIGEST_PREFIX)


def create_code(engine: Engine, name: str, role: Role) -> str:
    """Return a new code for a key with `name` and `role`, and delete the expired codes."""
    code = f"kmc_{secrets.token_urlsafe(24)}"  # Logging redacts secrets by their prefix.
    row = {
        "id": generate_id("key"),
        "name": name,
        "role": role,
        "digest": _DIGEST_PREFIX + keys.hash_secret(code),
    }
    with engine.begin() as connection:
        connection.execute(keys_table.delete().where(_IS_UNREDEEMED, _IS_EXPIRED))
        connection.execute(keys_table.insert().values(created_at=Now(), **row))
    return code


def redeem_code(engine: Engine, code: str) -> tuple[RowMapping, str]:
    """Exchange `code` for an API key, and return its row and its secret."""
    secret = keys.generate_secret()
    statement = (
        keys_table.update()
        .where(keys_table.c.digest == _DIGEST_PREFIX + keys.hash_secret(code), ~_IS_EXPIRED)
        .values(digest=keys.hash_secret(secret), created_at=Now())
    )
    with engine.begin() as connection:
        row = connection.execute(statement.returning(keys_table)).mappings().first()
    if row is None:
        raise Unauthorized(
            "This sign-in link has been used, or has expired. `kernmill dashboard` prints another.",
            "invalid_code",
        )
    return row, secret
