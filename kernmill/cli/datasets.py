"""`kernmill datasets`."""

from typing import Any

from kernmill.cli import output
from kernmill.cli.connection import open_client
from kernmill.cli.options import (
    DataFileArgument,
    JsonOption,
    LimitOption,
    Sha256Option,
    add_reading_options,
    create_group,
)
from kernmill.cli.submission import (
    upload_with_progress,
)

_COLUMN_FIELDS = ("name", "type", "missing")
_DATASET_FIELDS = ("id", "name", "format", "rows", "n_columns", "created_at")
_SHOWN_COLUMNS = 200


def list_datasets(
    sha256: Sha256Option = None, limit: LimitOption = None, as_json: JsonOption = False
) -> None:
    """List datasets."""
    with open_client(as_json) as client:
        output.print_list(client.datasets(sha256), as_json, limit, _DATASET_FIELDS)


datasets = create_group("Upload, list, inspect and delete datasets.", list_datasets)


@datasets.command("upload")
@add_reading_options(include_types=True)
def upload_dataset(
    reading_options: dict[str, Any],
    file: DataFileArgument,
    as_json: JsonOption = False,
) -> None:
    """Upload a file, and show how its columns were read."""
    with open_client(as_json) as client:
        _print_dataset(upload_with_progress(client.upload, file, reading_options), as_json)


@datasets.command("get")
def get_dataset(id: str, as_json: JsonOption = False) -> None:
    """Show a dataset and its columns."""
    with open_client(as_json) as client:
        dataset = client.dataset(id)
    _print_dataset(dataset, as_json)
    output.print_warnings(dataset["warnings"])


def _print_dataset(dataset: dict[str, Any], as_json: bool) -> None:
    output.print_document(dataset, as_json, (*_DATASET_FIELDS, "sha256"))
    if not as_json:
        print()
        output.print_list(dataset["columns"], False, _SHOWN_COLUMNS, _COLUMN_FIELDS)
        omitted_count = dataset["n_columns"] - _SHOWN_COLUMNS
        if omitted_count > 0:
            output.print_message(f"{omitted_count:,} more columns. Add --json for all of them.")


@datasets.command("delete")
def delete_dataset(id: str, as_json: JsonOption = False) -> None:
    """Delete a dataset. Its models keep working."""
    with open_client(as_json) as client:
        client.delete_dataset(id)
    output.print_deleted(id, as_json)
