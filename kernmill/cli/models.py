"""`kernmill models`."""

from collections import Counter
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from kernmill.cli import explain, output, report
from kernmill.cli.connection import open_client
from kernmill.cli.options import (
    DatasetOption,
    JsonOption,
    LimitOption,
    ModelArgument,
    Sha256Option,
    TagsOption,
    create_group,
    parse_tags,
)

_MAX_LISTED_SCALES = 3


class ModelFormat(StrEnum):
    kernmill = "kernmill"
    onnx = "onnx"


def list_models(
    dataset: DatasetOption = None,
    sha256: Sha256Option = None,
    task: Annotated[str | None, typer.Option(help="Filter by task.")] = None,
    seed: Annotated[int | None, typer.Option(help="Filter by seed.")] = None,
    version: Annotated[str | None, typer.Option(help="Filter by Kernmill version.")] = None,
    tags: TagsOption = None,
    limit: LimitOption = None,
    as_json: JsonOption = False,
) -> None:
    """List models."""
    fields = ("id", "spec.target", "metrics.metric", "metrics.value", "lineage.tags", "created_at")
    filters = {"dataset": dataset, "sha256": sha256, "task": task, "seed": seed, "version": version}
    with open_client(as_json) as client:
        output.print_list(client.models(parse_tags(tags), **filters), as_json, limit, fields)


models = create_group("List, inspect, export, import and delete models.", list_models)


@models.command("get")
def get_model(model: ModelArgument, as_json: JsonOption = False) -> None:
    """Show a model and its scores."""
    with open_client(as_json) as client:
        _print_model(client.model(model), as_json)


def _print_model(model: dict[str, Any], as_json: bool) -> None:
    if as_json:
        output.print_json(model)
    else:
        report.print_result(None, model)


@models.command("kernels")
def list_kernels(
    model: ModelArgument, limit: LimitOption = None, as_json: JsonOption = False
) -> None:
    """Show a model's kernels in decreasing order of their share of the weight."""
    with open_client(as_json) as client:
        kernels = list(islice(client.kernels(model), limit))
    if as_json:
        output.print_json(kernels)
        return
    fields = ["name", "type", "weight", "share"]
    for kernel in kernels:
        if share_range := kernel["share_over_folds"]:
            kernel["over_folds"] = f"{share_range['min']:.3f} to {share_range['max']:.3f}"
        if scales := kernel.get("scales"):
            kernel["largest_scales"] = dict(Counter(scales).most_common(_MAX_LISTED_SCALES))
    fields += [
        name
        for name in ("over_folds", "largest_scales")
        if any(name in kernel for kernel in kernels)
    ]
    output.print_list(kernels, False, None, fields)


models.command("importance")(explain.show_importance)
models.command("curves")(explain.show_curves)
models.command("ensemble")(explain.print_ensemble)
models.command("support-vectors")(explain.list_support_vectors)


@models.command("out-of-fold")
def print_out_of_fold(model: ModelArgument, as_json: JsonOption = False) -> None:
    """Print, as CSV, the evaluation's prediction for each held-out row."""
    with open_client(as_json) as client:
        if as_json:
            output.print_json(client.out_of_fold(model))
        else:
            client.out_of_fold_csv(model, typer.get_binary_stream("stdout"))


@models.command("export")
def export_model(
    model: ModelArgument,
    file: Annotated[Path, typer.Argument(dir_okay=False, help="The output file.")],
    format: Annotated[
        ModelFormat | None, typer.Option(help="By default, onnx for a name that ends in .onnx.")
    ] = None,
    coverage: Annotated[
        float | None, typer.Option(help="For regression in ONNX, add intervals of this coverage.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Save a model, for `kernmill.load`, another server or onnxruntime."""
    file_format = format or ("onnx" if file.suffix.lower() == ".onnx" else "kernmill")
    with open_client(as_json) as client:
        result = {
            "model": client.export(model, file, file_format, coverage),
            "format": file_format,
            "file": str(file),
        }
    output.print_document(result, as_json, list(result))


@models.command("import")
def import_model(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False)], as_json: JsonOption = False
) -> None:
    """Store an exported model. It gets a new id."""
    with open_client(as_json) as client:
        _print_model(client.import_model(file), as_json)


@models.command("delete")
def delete_model(model: ModelArgument, as_json: JsonOption = False) -> None:
    """Delete a model that no alias points at."""
    with open_client(as_json) as client:
        client.delete_model(model)
    output.print_deleted(model, as_json)
