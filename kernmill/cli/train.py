"""`kernmill train`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from kernmill.cli import output
from kernmill.cli.connection import open_client
from kernmill.cli.options import (
    DataFileArgument,
    DryRunOption,
    JsonOption,
    NoWaitOption,
    SummaryOption,
    TagsOption,
    add_reading_options,
    parse_pairs,
    parse_tags,
)
from kernmill.cli.submission import follow_job, print_dry_run, read_spec, upload_with_progress
from kernmill.client.transport import Document

_THRESHOLD_SYNTAX = "a probability, a metric, min_precision=P, min_recall=R or costs=FP,FN"


def _make_promotion_option(help: str, **settings: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Promotion", **settings)


def _make_model_option(help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="The model", **settings)


@add_reading_options(include_types=True)
def train_model(
    reading_options: dict[str, Any],
    file: DataFileArgument,
    target: Annotated[str | None, typer.Option(help="The column to predict.")] = None,
    spec: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A JSON job spec. Options override it."),
    ] = None,
    task: Annotated[
        str | None, typer.Option(help="classification, regression or one_class.")
    ] = None,
    ignore: Annotated[list[str] | None, typer.Option(help="A column to exclude.")] = None,
    id: Annotated[str | None, typer.Option(help="The column that identifies each row.")] = None,
    group: Annotated[
        str | None, typer.Option(help="Rows with the same value in this column stay in one fold.")
    ] = None,
    time: Annotated[
        str | None,
        typer.Option(help="Validate on later rows by this column. By default, the sorted date."),
    ] = None,
    shuffle: Annotated[
        bool, typer.Option("--shuffle", help="Shuffle the folds, even if a date sorts the rows.")
    ] = False,
    positive_class: Annotated[
        str | None, typer.Option(help="The class that precision, recall and thresholds refer to.")
    ] = None,
    threshold: Annotated[
        str | None, typer.Option(help=f"When to predict that class: {_THRESHOLD_SYNTAX}.")
    ] = None,
    kernels: Annotated[
        list[str] | None,
        _make_model_option(
            "Use this kernel: one for each view, if any.", "--kernel", metavar="TYPE"
        ),
    ] = None,
    learn_scales: Annotated[
        bool, _make_model_option("Learn the column scales of each --kernel.", "--learn-scales")
    ] = False,
    loss: Annotated[
        str | None, _make_model_option("hinge or logistic; epsilon_insensitive or squared.")
    ] = None,
    scale: Annotated[
        str | None, _make_model_option("auto, none, standard, minmax, quantile or robust.")
    ] = None,
    target_transform: Annotated[
        str | None, _make_model_option("For regression: auto, none or log.")
    ] = None,
    centers: Annotated[
        str | None,
        _make_model_option("Fit on this many Nystrom centers, or exactly.", metavar="COUNT|all"),
    ] = None,
    device: Annotated[str | None, _make_model_option("auto, cpu or cuda.")] = None,
    views: Annotated[
        list[str] | None,
        typer.Option(
            "--view", metavar="NAME=COLUMN", help="Add a column, or FIRST..LAST, to a view."
        ),
    ] = None,
    joins: Annotated[
        list[str] | None,
        typer.Option("--join", metavar="NAME=FILE", help="Join a file by --id, as a view."),
    ] = None,
    time_limit: Annotated[float | None, typer.Option(help="The time limit, in seconds.")] = None,
    tags: TagsOption = None,
    alias: Annotated[
        str | None, _make_promotion_option("Move this alias to the model, bypassing the gate.")
    ] = None,
    promote: Annotated[
        str | None,
        _make_promotion_option("Move this alias if the model passes the gate.", metavar="ALIAS"),
    ] = None,
    holdout: Annotated[
        Path | None,
        _make_promotion_option(
            "Rows for the gate; without --promote, for the score.", exists=True, dir_okay=False
        ),
    ] = None,
    metric: Annotated[
        str | None, _make_promotion_option("The metric that the gate compares.")
    ] = None,
    margin: Annotated[
        float | None, _make_promotion_option("The gate's non-inferiority margin.", min=0)
    ] = None,
    min_value: Annotated[
        float | None,
        _make_promotion_option(
            "The metric's worst acceptable value. By default, beat a constant prediction."
        ),
    ] = None,
    summary: SummaryOption = None,
    no_wait: NoWaitOption = False,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
) -> None:
    """Upload a file, train on it, and print the result.

    Exits with 0 on success, 1 on failure, 2 on a usage error, and 3 if the gate rejects the model.
    """
    document = read_spec(spec) if spec else {}
    document |= _drop_none(target=target, task=task, ignore=ignore, time_limit=time_limit)
    document |= _drop_none(id=id, group=group, loss=loss, scale=scale, device=device)
    document |= _drop_none(target_transform=target_transform, centers=_parse_centers(centers))
    document |= _drop_none(positive_class=positive_class, time=False if shuffle else time)
    document |= _drop_none(decision_threshold=_parse_threshold(threshold))
    if shuffle and time is not None:
        raise typer.BadParameter("it cannot be combined with --time", param_hint="--shuffle")
    if learn_scales and not kernels:
        raise typer.BadParameter("it requires --kernel", param_hint="--learn-scales")
    joined_files = dict(parse_pairs(joins, "--join", "NAME=FILE"))
    if joined_files and "id" not in document:
        raise typer.BadParameter("it requires --id, the column to join on", param_hint="--join")
    _add_views_and_kernels(document, views, list(joined_files), kernels)
    if learn_scales:
        document["kernels"] = [kernel | {"scales": "learned"} for kernel in document["kernels"]]
    if tags:
        document["tags"] = _get_object_field(document, "tags") | parse_tags(tags)
    gate_options = _drop_none(alias=promote, metric=metric, margin=margin, min_value=min_value)
    if alias and (gate_options or document.get("promote") or no_wait):
        raise typer.BadParameter(
            "it cannot be combined with --promote or --no-wait", param_hint="--alias"
        )
    if holdout and promote is None and document.pop("promote", None):
        output.print_warnings(
            ["Without --promote, --holdout only scores: the spec's `promote` is ignored."]
        )
    gate = _get_object_field(document, "promote") | gate_options
    if gate and not ("alias" in gate and (holdout or "dataset" in gate)):
        raise typer.BadParameter("the gate requires both --promote ALIAS and --holdout FILE")
    with open_client(as_json) as client:
        with client.create_upload_batch(temporary=dry_run) as uploads:
            upload = partial(upload_with_progress, uploads.add_dataset)
            document["dataset"] = upload(file, reading_options)["id"]
            for name, path in joined_files.items():
                options = reading_options | {"types": None}  # --type applies to `file` only.
                document["views"][name] = upload(Path(path), options)["id"]
            if gate:
                document["promote"] = gate
            if holdout:
                holdout_id = upload(holdout, reading_options)["id"]
                document["promote" if gate else "evaluate"] = gate | {"dataset": holdout_id}
            if dry_run:
                print_dry_run(uploads.submit_spec(client.dry_run, document), as_json)
                return
            job = uploads.submit_spec(client.submit, document)
        job = follow_job(
            client,
            job,
            wait=not no_wait,
            as_json=as_json,
            summary_path=summary,
            cancel_on_interrupt=True,
        )
        if alias:
            client.set_alias(alias, job["model"])
            output.print_message(f"The alias {alias} now serves this model.")


def _add_views_and_kernels(
    document: Document, views: list[str] | None, joined_names: list[str], kernels: list[str] | None
) -> None:
    view_columns: dict[str, list[str]] = {name: [] for name in joined_names}
    for name, column in parse_pairs(views, "--view", "NAME=COLUMN"):
        if name in joined_names:
            raise typer.BadParameter(f"--join already defines {name!r}", param_hint="--view")
        view_columns.setdefault(name, []).append(column)
    if view_columns:
        document["views"] = _get_object_field(document, "views") | view_columns
    if kernels:
        view_names = _get_object_field(document, "views") or ["all"]
        document["kernels"] = [
            {"type": kernel, "columns": view} for view in view_names for kernel in kernels
        ]


def _parse_centers(text: str | None) -> int | str | None:
    if text is None or text == "all":
        return text
    try:
        return int(text)
    except ValueError:
        raise typer.BadParameter('expected an integer or "all"', param_hint="--centers") from None


def _parse_threshold(text: str | None) -> float | Document | None:
    if text is None:
        return None
    name, separator, value = text.partition("=")
    try:
        if not separator:
            return {"metric": text} if text[:1].isalpha() else float(text)
        if name != "costs":
            return {name: float(value)}
        false_positive, false_negative = map(float, value.split(","))
    except ValueError:
        raise typer.BadParameter(
            f"expected {_THRESHOLD_SYNTAX}", param_hint="--threshold"
        ) from None
    return {"costs": {"false_positive": false_positive, "false_negative": false_negative}}


def _drop_none(**options: Any) -> Document:
    return {name: value for name, value in options.items() if value is not None}


def _get_object_field(document: Document, name: str) -> Document:
    value = document.get(name) or {}
    if not isinstance(value, dict):
        raise typer.BadParameter(f"`{name}` must be a JSON object", param_hint="the spec")
    return value
