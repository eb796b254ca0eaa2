"""`kernmill predict`."""

import sys
from typing import Annotated, Any

import typer

from kernmill.cli import output
from kernmill.cli.connection import open_client
from kernmill.cli.options import (
    DataFileArgument,
    JsonOption,
    KeepOption,
    ModelArgument,
    OutputOption,
    add_reading_options,
    get_output_format,
    resolve_input,
)
from kernmill.client.transport import Document

_SHOWN_ROWS = 40


@add_reading_options(include_types=False)
def predict_rows(
    reading_options: dict[str, Any],
    model: ModelArgument,
    file: DataFileArgument,
    keep: KeepOption = None,
    output_path: OutputOption = None,
    mark_invalid: Annotated[
        bool, typer.Option("--mark-invalid", help="Predict the valid rows, and mark the others.")
    ] = False,
    escape_formulas: Annotated[
        bool, typer.Option(help="In CSV, put ' before text that a spreadsheet would run.")
    ] = True,
    include_model: Annotated[
        bool, typer.Option("--include-model", help="In CSV, add a column with the model's id.")
    ] = False,
    coverage: Annotated[
        float | None,
        typer.Option(help="For regression, add intervals that cover this share of rows: 0.9."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Predict for each row of a file: a table in a terminal, otherwise CSV, Parquet or JSON."""
    output_format = get_output_format(output_path, as_json, ["csv", "parquet", "json"])
    data = resolve_input(file)
    # A default is not sent, since an older server would reject the parameter.
    options = reading_options | {
        "keep": keep,
        "mark_invalid": mark_invalid or None,
        "escape_formulas": None if escape_formulas else False,
        "include_model": include_model or None,
        "coverage": coverage,
    }
    with open_client(as_json) as client:
        if output_format == "json":
            response = client.predict(model, data, **options)
            output.print_json(response, indent=False, output_path=output_path)
        elif not (output_path or keep or mark_invalid) and sys.stdout.isatty():
            response = client.predict(model, data, **options)
            _print_predictions(response, client.model(response["model"])["classes"])
        else:
            write = client.predict_parquet if output_format == "parquet" else client.predict_csv
            response = write(
                model, data, output_path or typer.get_binary_stream("stdout"), **options
            )
        output.print_warnings(response["warnings"])


def _print_predictions(response: Document, classes: list[Any] | None) -> None:
    columns = {"prediction": response["predictions"][:_SHOWN_ROWS]}
    if classes and response["probabilities"]:
        # The threshold need not be 0.5, so the predicted class need not be the most probable.
        pairs = zip(columns["prediction"], response["probabilities"], strict=False)
        columns["probability"] = [values[classes.index(label)] for label, values in pairs]
    if response.get("intervals"):
        columns["lower"], columns["upper"] = zip(*response["intervals"][:_SHOWN_ROWS], strict=True)
    rows = zip(range(1, _SHOWN_ROWS + 1), *columns.values(), strict=False)
    output.print_table(["row", *columns], rows)
    omitted_count = len(response["predictions"]) - _SHOWN_ROWS
    if omitted_count > 0:
        output.print_message(
            f"{omitted_count:,} more rows. Add --output FILE for all of them, with their scores."
        )
