"""`kernmill keys`."""

from typing import Annotated

import typer

from kernmill.cli import output
from kernmill.cli.connection import open_client
from kernmill.cli.options import JsonOption, KeyRole, LimitOption, create_group

_KEY_FIELDS = ("id", "name", "role", "created_at")


def list_keys(limit: LimitOption = None, as_json: JsonOption = False) -> None:
    """List API keys, without their secrets."""
    with open_client(as_json) as client:
        output.print_list(client.keys(), as_json, limit, _KEY_FIELDS)


keys = create_group("Create, list and revoke API keys.", list_keys)


@keys.command("create")
def create_key(
    name: str,
    role: Annotated[KeyRole, typer.Option(help="The key's role.")] = KeyRole.predict,
    as_json: JsonOption = False,
) -> None:
    """Create a key. Its secret is shown only once."""
    with open_client(as_json) as client:
        output.print_document(client.create_key(name, role), as_json, (*_KEY_FIELDS, "key"))


@keys.command("get")
def get_key(id: str, as_json: JsonOption = False) -> None:
    """Show a key's name and role."""
    with open_client(as_json) as client:
        output.print_document(client.key(id), as_json, _KEY_FIELDS)


@keys.command("delete")
def delete_key(id: str, as_json: JsonOption = False) -> None:
    """Revoke a key."""
    with open_client(as_json) as client:
        client.revoke_key(id)
    output.print_deleted(id, as_json)
