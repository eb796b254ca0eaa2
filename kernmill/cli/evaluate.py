"""`kernmill evaluate`."""

from typing import Annotated, Any

import typer

from kernmill.cli import output
from kernmill.cli.connection import EXIT_DEGRADED, open_client
from kernmill.cli.options import (
    DataFileArgument,
    JsonOption,
    LimitOption,
    ModelArgument,
    add_reading_options,
    resolve_input,
)
from kernmill.cli.report import format_estimate
from kernmill.client.transport import Document


@add_reading_options(include_types=True)
def evaluate_model(
    reading_options: dict[str, Any],
    model: ModelArgument,
    file: DataFileArgument,
    max_drift: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="Exit with code 4 if a column has a larger distance."),
    ] = None,
    fail_if_worse: Annotated[
        bool,
        typer.Option(
            "--fail-if-worse", help="Exit with code 4 if the metric is shown to be worse."
        ),
    ] = False,
    limit: LimitOption = 10,
    as_json: JsonOption = False,
) -> None:
    """Score a model on new rows, and measure each column's drift. The target is optional."""
    with open_client(as_json) as client:
        result = client.evaluate(model, resolve_input(file), **reading_options)
    if as_json:
        output.print_json(result)
    else:
        _print_result(result, limit)
    failures = _list_failures(result, max_drift, fail_if_worse)
    for failure in failures:
        output.print_message(f"Check failed: {failure}")
    if failures:
        raise typer.Exit(EXIT_DEGRADED)


def _print_result(result: Document, limit: int | None) -> None:
    print(f"Model {result['model']} on {result['rows']:,} rows")
    if metrics := result["metrics"]:
        training_scores = (result["training_metrics"] or {}).get("scores", {})
        rows = [
            (name, _format_score(score), _format_score(training_scores.get(name)))
            for name, score in metrics["scores"].items()
        ]
        print()
        output.print_table(["metric", f"on {metrics['rows']:,} rows", "at training"], rows)
        if (positive_class := metrics.get("positive_class")) is not None:
            print(f"Positive class: {output.format_value(positive_class)}")
    else:
        print("No row has a target, so there are no metrics.")
    if change := result["change"]:
        gain = format_estimate(change["difference"], change["interval"])
        print(f"Against training: {change['verdict']}, with a gain in {change['metric']} of {gain}")
    if result["drift"]:
        print()
        fields = ("column", "type", "distance", "missing_rate", "training_missing_rate")
        output.print_list(result["drift"], False, limit, fields)
    output.print_warnings(result["warnings"])


def _format_score(score: Document | None) -> str:
    return format_estimate(score["value"], score["interval"]) if score else ""


def _list_failures(result: Document, max_drift: float | None, fail_if_worse: bool) -> list[str]:
    """Describe each requested check that fails. One that cannot be made fails too."""
    failures, change = [], result["change"]
    if max_drift is not None:
        drifted = [item["column"] for item in result["drift"] if item["distance"] > max_drift]
        if drifted:
            failures.append(f"drift exceeds {max_drift:g} in {output.format_value(drifted)}.")
        elif not result["drift"]:
            failures.append("--max-drift is set, and drift was not measured.")
    if fail_if_worse and not change:
        failures.append(
            "--fail-if-worse needs metrics both on these rows and at training. The model's metric "
            "must be defined on the rows, and a classifier needs rows of at least two classes."
        )
    elif fail_if_worse and change["verdict"] == "worse":
        failures.append(f"{change['metric']} is worse than at training.")
    return failures
