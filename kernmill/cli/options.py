"""The arguments and options that several commands share, and their parsers."""

from collections.abc import Callable
from enum import StrEnum
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

CommandFunction = Callable[..., None]

_TABLE_SUFFIXES = ("parquet", "jsonl", "xlsx", "npz", "arrow", "feather")


class DateOrder(StrEnum):
    dmy = "dmy"
    mdy = "mdy"


class KeyRole(StrEnum):
    admin = "admin"
    train = "train"
    predict = "predict"


def _make_reading_option(help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Reading the file", **settings)


JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
LimitOption = Annotated[int | None, typer.Option(min=1, help="Maximum number of items.")]
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A model id or an alias.")]
DataFileArgument = Annotated[
    Path,
    typer.Argument(exists=True, dir_okay=False, allow_dash=True, help="A table; - for stdin."),
]
TagsOption = Annotated[
    list[str] | None, typer.Option("--tag", metavar="NAME=VALUE", help="May be repeated.")
]
OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", dir_okay=False, help="Write to this file.")
]
DatasetOption = Annotated[str | None, typer.Option(help="Filter by dataset id.")]
Sha256Option = Annotated[str | None, typer.Option(help="Filter by the data file's SHA-256.")]
KeepOption = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN", help="Copy this input column, such as an id, to the output."),
]
SummaryOption = Annotated[
    Path | None, typer.Option(dir_okay=False, help="Append a Markdown summary to this file.")
]
NoWaitOption = Annotated[
    bool, typer.Option("--no-wait", help="Print the job and leave it running.")
]
DryRunOption = Annotated[
    bool, typer.Option("--dry-run", help="Validate the job and estimate its memory; store nothing.")
]
_READING_OPTIONS = {
    "types": Annotated[
        list[str] | None,
        _make_reading_option(
            "number, boolean, date, category, text or id.", "--type", metavar="COLUMN=TYPE"
        ),
    ],
    "header": Annotated[
        bool | None, _make_reading_option("Whether the first row names the columns.")
    ],
    "delimiter": Annotated[str | None, _make_reading_option("One character, tab or space.")],
    "decimal": Annotated[str | None, _make_reading_option("The decimal separator: . or ,")],
    "date_order": Annotated[DateOrder | None, _make_reading_option("How to read 01/02/2024.")],
    "encoding": Annotated[str | None, _make_reading_option("A text encoding, such as shift_jis.")],
    "first_index": Annotated[int | None, _make_reading_option("LIBSVM's first index: 0 or 1.")],
    "sheet": Annotated[str | None, _make_reading_option("The worksheet's name.")],
    "format": Annotated[
        str | None,
        _make_reading_option("Such as csv or libsvm, if detection is wrong.", "--file-format"),
    ],
}


def add_reading_options(include_types: bool) -> Callable[[CommandFunction], CommandFunction]:
    """Add the file-reading options to a command, which receives them as `reading_options`.

    `include_types` adds `--type`. Commands whose column types come from a model omit it.
    """
    options = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _READING_OPTIONS.items()
        if include_types or name != "types"
    ]

    def wrap_command(command: CommandFunction) -> CommandFunction:
        @wraps(command)
        def wrapper(**arguments: Any) -> None:
            reading_options = {option.name: arguments.pop(option.name) for option in options}
            reading_options["types"] = _parse_column_types(reading_options.get("types"))
            command(**arguments, reading_options=reading_options)

        parameters = dict(signature(command).parameters)
        del parameters["reading_options"]
        wrapper.__signature__ = Signature([*parameters.values(), *options])  # type: ignore[attr-defined]
        return wrapper

    return wrap_command


def create_group(help: str, list_command: CommandFunction) -> typer.Typer:
    """Create a command group with `list_command` as both `list` and the default subcommand."""
    group = typer.Typer(help=help)
    group.command("list")(list_command)

    @wraps(list_command)
    def run_default_command(context: typer.Context, **options: Any) -> None:
        if context.invoked_subcommand is None:
            list_command(**options)
        elif any(options.values()):
            raise typer.BadParameter(f"put options after `{context.invoked_subcommand}`")

    context_parameter = Parameter(
        "context", Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context
    )
    parameters = [context_parameter, *signature(list_command).parameters.values()]
    run_default_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    group.callback(invoke_without_command=True, help=help)(run_default_command)
    return group


def _parse_column_types(types: list[str] | None) -> dict[str, str]:
    # Split at the last "=", because a column name can contain one and a type name cannot.
    return dict(parse_pairs(types, "--type", "COLUMN=TYPE", str.rpartition))


def parse_pairs(
    values: list[str] | None,
    option: str,
    metavar: str,
    partition: Callable[[str, str], tuple[str, str, str]] = str.partition,
) -> list[tuple[str, str]]:
    """Split each value of a repeatable `option` at "=". `metavar` is for the usage error."""
    pairs = []
    for text in values or ():
        name, separator, value = partition(text, "=")
        if not separator:
            raise typer.BadParameter(f"expected {metavar}, got {text!r}", param_hint=option)
        pairs.append((name, value))
    return pairs


def parse_tags(tags: list[str] | None) -> dict[str, str]:
    return dict(parse_pairs(tags, "--tag", "NAME=VALUE"))


def get_output_format(output_path: Path | None, as_json: bool, formats: list[str]) -> str:
    """Return the one of `formats` that --json or the suffix of --output selects, or else "csv"."""
    suffix = output_path.suffix[1:].lower() if output_path else ""
    output_format = "json" if as_json else suffix if suffix in formats else "csv"
    if suffix in _TABLE_SUFFIXES and suffix != output_format:
        choices = "json" if as_json else ", ".join(formats)
        raise typer.BadParameter(f"cannot write {suffix}, only {choices}", param_hint="--output")
    return output_format


def resolve_input(file: Path) -> Any:
    """Return standard input if `file` is "-", and `file` otherwise."""
    return typer.get_binary_stream("stdin") if str(file) == "-" else file
