"""`kernmill explain`, and the subcommands of `kernmill models` that inspect a model."""

import sys
from enum import StrEnum
from typing import Annotated, Any

import typer

from kernmill.cli import output
from kernmill.cli.connection import open_client
from kernmill.cli.options import (
    DataFileArgument,
    JsonOption,
    KeepOption,
    LimitOption,
    ModelArgument,
    OutputOption,
    add_reading_options,
    get_output_format,
    resolve_input,
)
from kernmill.client.transport import Document

_SHOWN_ROWS = 10
_SHOWN_CONTRIBUTIONS = 8
_SHOWN_POINTS = 9

ClassOption = Annotated[
    str | None, typer.Option("--class", help="The class that positive values favour.")
]
AgainstOption = Annotated[
    str | None, typer.Option(help="The class to compare with. By default, the mean of the others.")
]


class ContributionGrouping(StrEnum):
    column = "column"
    view = "view"
    kernel = "kernel"


@add_reading_options(include_types=False)
def explain_rows(
    reading_options: dict[str, Any],
    model: ModelArgument,
    file: DataFileArgument,
    by: Annotated[
        ContributionGrouping | None,
        typer.Option(help="By default, column if the kernels allow it."),
    ] = None,
    top: Annotated[
        int | None, typer.Option(min=1, help="Keep this many of each row's largest contributions.")
    ] = None,
    label: ClassOption = None,
    support_vectors: Annotated[
        int, typer.Option(min=0, help="Support vectors to list per row. Not in CSV.")
    ] = 0,
    keep: KeepOption = None,
    output_path: OutputOption = None,
    as_json: JsonOption = False,
) -> None:
    """Decompose each row's score into contributions: tables in a terminal, otherwise CSV."""
    as_json = get_output_format(output_path, as_json, ["csv", "json"]) == "json"
    data = resolve_input(file)
    options = reading_options | {
        "by": by,
        "top": top,
        "label": label,
        "support_vectors": support_vectors,
        "keep": keep,
    }
    with open_client(as_json) as client:
        if as_json:
            response = client.explain(model, data, **options)
            output.print_json(response, indent=False, output_path=output_path)
        elif not (output_path or keep) and (sys.stdout.isatty() or support_vectors):
            response = client.explain(model, data, **options | {"top": top or _SHOWN_CONTRIBUTIONS})
            _print_explanations(response["explanations"])
            _print_interpretation(response)
        else:
            destination = output_path or typer.get_binary_stream("stdout")
            response = client.explain_csv(model, data, destination, **options)
        output.print_warnings(response["warnings"])


def _print_explanations(explanations: list[Document]) -> None:
    for row_number, explanation in enumerate(explanations[:_SHOWN_ROWS], 1):
        prediction = output.format_value(explanation["prediction"])
        print(f"Row {row_number}: {prediction}{_format_class_pair(explanation)}")
        rest = [("(rest)", explanation["rest"])] if abs(explanation["rest"]) > 1e-12 else []
        contributions = [
            ("(base)", explanation["base"]),
            *explanation["contributions"].items(),
            *rest,
        ]
        output.print_table(None, [*contributions, ("(score)", explanation["score"])])
        for column, words in explanation.get("words", {}).items():
            output.print_table([f"word in {column}", "adds"], list(words.items()))
        if "support_vectors" in explanation:
            _print_support_vectors(explanation["support_vectors"])
        print()
    omitted_count = len(explanations) - _SHOWN_ROWS
    if omitted_count > 0:
        output.print_message(
            f"{omitted_count:,} more rows. Add --output FILE or --json for all of them."
        )


def _print_interpretation(response: Document) -> None:
    background = response["background"]
    if background and background["of"] == "zeros":
        output.print_message("Shapley values, relative to the empty row.")
    elif background:
        output.print_message(
            f"Shapley values, relative to the cells of {background['rows']:,} {background['of']}."
        )
    _print_units(response)


def _print_units(response: Document) -> None:
    if response["units"] == "log_target":
        output.print_message("Scores are in log units: ln(prediction + target_offset).")


def _format_class_pair(document: Document) -> str:
    if document["class"] is None:
        return ""
    negative_class = "the others" if document["against"] is None else document["against"]
    return output.format_value(f" (positive is for {document['class']}, against {negative_class})")


def _print_support_vectors(items: list[Document]) -> None:
    output.print_list(items, False, None, ("row", "label", "influence", "values"))


def show_importance(
    model: ModelArgument,
    dataset: Annotated[
        str | None, typer.Option(help="Measure permutation importance on this held-out dataset.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option(help="The metric to measure. Requires --dataset.")
    ] = None,
    limit: LimitOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's columns, most important first."""
    if metric and not dataset:
        raise typer.BadParameter("it requires --dataset", param_hint="--metric")
    with open_client(as_json) as client:
        response = client.importances(model, dataset, metric=metric, limit=limit)
    if as_json:
        output.print_json(response)
        return
    if views := response.get("views"):
        print(f"Views: {views['metric']} lost on {views['rows']:,} held-out rows when permuted")
        output.print_list(views["items"], False, None, ("view", "importance", "interval"))
        print()
    fields, row_count = ["column", "importance"], response["rows"]
    if response["method"] == "permutation":
        print(f"Permutation importance: {response['metric']} lost on {row_count:,} held-out rows")
        fields.append("interval")
    else:
        print(f"Mean size of the contribution, over {row_count:,} rows")
    if any("relevance" in item for item in response["items"]):
        fields.append("relevance")
    output.print_list(response["items"], False, None, fields)


def show_curves(
    model: ModelArgument,
    columns: Annotated[list[str] | None, typer.Option("--column", help="May be repeated.")] = None,
    label: ClassOption = None,
    against: AgainstOption = None,
    points: Annotated[
        int | None, typer.Option(min=4, help="Maximum number of points per curve.")
    ] = None,
    limit: LimitOption = 20,
    as_json: JsonOption = False,
) -> None:
    """Show each column's contribution to an additive model's score."""
    points = points or (None if as_json else _SHOWN_POINTS)
    with open_client(as_json) as client:
        response = client.curves(
            model, columns, label=label, against=against, points=points, limit=limit
        )
    if as_json:
        output.print_json(response)
        return
    print(f"Base {output.format_value(response['base'])}{_format_class_pair(response)}")
    for curve in response["items"]:
        special_rows = [
            (f"({name})", curve[name]["y"]) for name in ("other", "missing") if curve[name]
        ]
        print()
        rows = [*zip(curve["x"], curve["y"], strict=True), *special_rows]
        output.print_table([curve["column"], "adds"], rows)
    _print_units(response)


def print_ensemble(
    model: ModelArgument,
    label: ClassOption = None,
    against: AgainstOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print, as CSV, the weighted stumps whose sum is the model's score."""
    with open_client(as_json) as client:
        if as_json:
            output.print_json(client.ensemble(model, label=label, against=against))
        else:
            destination = typer.get_binary_stream("stdout")
            client.ensemble_csv(model, destination, label=label, against=against)


def list_support_vectors(
    model: ModelArgument, limit: LimitOption = 20, as_json: JsonOption = False
) -> None:
    """Show a model's support vectors, most influential first."""
    with open_client(as_json) as client:
        response = client.support_vectors(model, limit)
    if as_json:
        output.print_json(response)
    else:
        _print_support_vectors(response["items"])
