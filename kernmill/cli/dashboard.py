"""`kernmill dashboard`, and the dashboard's sign-in links."""

from typing import Annotated

import typer

from kernmill.cli import output
from kernmill.cli.connection import open_client
from kernmill.cli.options import JsonOption, KeyRole

DEFAULT_KEY_NAME = "dashboard"


def _build_link(url: str, code: str) -> str:
    # Browsers do not send the URL fragment, so no server or proxy can log the code.
    return f"{url}/#code={code}"


def format_sign_in_message(url: str, code: str) -> str:
    return (
        f"Open the dashboard with this link, which signs in once:\n\n  {_build_link(url, code)}\n"
    )


def print_sign_in_link(
    name: Annotated[
        str, typer.Option(help="Name of the key that the link creates.")
    ] = DEFAULT_KEY_NAME,
    role: Annotated[KeyRole, typer.Option(help="Role of that key.")] = KeyRole.admin,
    as_json: JsonOption = False,
) -> None:
    """Print a link that signs in to the dashboard. It works once, within an hour."""
    with open_client(as_json) as client:
        sign_in_code = client.create_sign_in_code(name, role)
        if as_json:
            output.print_json(
                {**sign_in_code, "link": _build_link(client.url, sign_in_code["code"])}
            )
        else:
            print(format_sign_in_message(client.url, sign_in_code["code"]))
