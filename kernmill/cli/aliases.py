"""`kernmill aliases`."""

from typing import Annotated

import typer

from kernmill.cli import output
from kernmill.cli.connection import open_client
from kernmill.cli.options import (
    JsonOption,
    LimitOption,
    ModelArgument,
    create_group,
)

ExpectedOption = Annotated[
    str | None,
    typer.Option(help='Fail unless it points at this model id; "" requires a new alias.'),
]
_ALIAS_FIELDS = ("name", "model", "updated_at")


def list_aliases(limit: LimitOption = None, as_json: JsonOption = False) -> None:
    """List aliases."""
    with open_client(as_json) as client:
        output.print_list(client.aliases(), as_json, limit, _ALIAS_FIELDS)


aliases = create_group("Point stable names at models, and roll them back.", list_aliases)


@aliases.command("get")
def get_alias(name: str, as_json: JsonOption = False) -> None:
    """Show which model an alias points at, and which a rollback would serve."""
    with open_client(as_json) as client:
        output.print_document(client.alias(name), as_json, (*_ALIAS_FIELDS, "rollback_target"))


@aliases.command("set")
def set_alias(
    name: str, model: ModelArgument, expected: ExpectedOption = None, as_json: JsonOption = False
) -> None:
    """Create or move an alias, bypassing the promotion gate."""
    with open_client(as_json) as client:
        output.print_document(client.set_alias(name, model, expected), as_json, _ALIAS_FIELDS)


@aliases.command("rollback")
def roll_back_alias(
    name: str,
    expected: ExpectedOption = None,
    expected_target: Annotated[
        str | None, typer.Option(help="Fail unless the rollback would serve this model id.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Move an alias back to its previous model. Idempotent if both model ids are provided."""
    with open_client(as_json) as client:
        output.print_document(
            client.rollback(name, expected, expected_target), as_json, _ALIAS_FIELDS
        )


@aliases.command("history")
def list_alias_history(name: str, limit: LimitOption = None, as_json: JsonOption = False) -> None:
    """Show who moved an alias, and when."""
    fields = ("created_at", "action", "model", "previous", "by", "job")
    with open_client(as_json) as client:
        output.print_list(client.history(name), as_json, limit, fields)


@aliases.command("delete")
def delete_alias(name: str, as_json: JsonOption = False) -> None:
    """Delete an alias. Its model is not deleted."""
    with open_client(as_json) as client:
        client.delete_alias(name)
    output.print_deleted(name, as_json)
