"""The steps of a training job that several commands share: read the spec, upload, and follow."""

import json
from collections.abc import Callable
from pathlib import Path

import typer

from kernmill.cli import output, report
from kernmill.cli.connection import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_NOT_PROMOTED
from kernmill.cli.options import resolve_input
from kernmill.client import Client, JobFailed, KernmillError
from kernmill.client.transport import Document

_OPTIONAL_PLAN_FIELDS = ("positive_class", "decision_threshold", "time")


def read_spec(path: Path) -> Document:
    try:
        spec = json.loads(path.read_bytes())
    except (RecursionError, ValueError) as error:
        message = f"{path} is not valid JSON: {error}"
        raise typer.BadParameter(message, param_hint="the spec") from None
    if not isinstance(spec, dict):
        raise typer.BadParameter(f"{path} must contain one JSON object", param_hint="the spec")
    return spec


def upload_with_progress(
    upload: Callable[..., Document], file: Path, reading_options: Document
) -> Document:
    """Call `upload` on `file` with a progress bar, and print the dataset's id and warnings."""
    with output.show_progress() as update_progress:
        dataset = upload(
            resolve_input(file),
            on_sent=lambda sent, total: update_progress(
                f"uploading {file.name}", sent / total, None
            ),
            **reading_options,
        )
    shape = f"{dataset['rows']:,} rows and {dataset['n_columns']:,} columns"
    output.print_message(f"{dataset['name']} is dataset {dataset['id']}: {shape}.")
    output.print_warnings(dataset["warnings"])
    return dataset


def print_dry_run(plan: Document, as_json: bool) -> None:
    if as_json:
        output.print_json(plan)
        return
    estimate_mib = plan["memory"]["estimate_bytes"] >> 20
    limit_mib = plan["memory"]["limit_bytes"] >> 20
    summary = {
        "task": plan["spec"]["task"],
        "metric": plan["spec"]["search"]["metric"],
        **{name: plan[name] for name in ("rows", "features", "classes", "kernels")},
        **{name: plan["spec"][name] for name in _OPTIONAL_PLAN_FIELDS if plan["spec"].get(name)},
        "memory": f"about {estimate_mib:,} MiB of {limit_mib:,} MiB",
    }
    output.print_document(summary, False, list(summary))
    output.print_warnings(plan["warnings"])


def follow_job(
    client: Client,
    job: Document,
    *,
    wait: bool,
    as_json: bool,
    summary_path: Path | None,
    cancel_on_interrupt: bool = False,
    timeout: float | None = None,
) -> Document:
    """Print `job`, after it finishes if `wait`. Exit if it failed or the gate rejected it."""
    if wait:
        try:
            job = _wait_with_progress(client, job["id"], timeout)
        except KeyboardInterrupt:
            status = client.cancel(job["id"])["status"] if cancel_on_interrupt else "not cancelled"
            output.print_message(f"Interrupted. Job {job['id']}: {status}.")
            raise typer.Exit(EXIT_INTERRUPTED) from None
    model = find_job_model(client, job)
    if as_json:
        model_fields = ("solution", "metrics", "warnings")
        output.print_json(job | {name: model[name] for name in model_fields if model})
    else:
        report.print_result(job, model)
    if summary_path:
        with open(summary_path, "a", encoding="utf-8") as file:
            file.write(report.render_markdown(job, model))
    if job["status"] in ("failed", "cancelled"):
        output.print_message(f"Error: {JobFailed(job)}")
        raise typer.Exit(EXIT_FAILED)
    if job["gate"] and not job["gate"]["promoted"]:
        raise typer.Exit(EXIT_NOT_PROMOTED)
    return job


def _wait_with_progress(client: Client, job_id: str, timeout: float | None) -> Document:
    """Wait for a job with a progress bar, and print each distinct `warning` once."""
    printed_warnings: set[str] = set()
    with output.show_progress() as update_progress:

        def report_progress(job: Document) -> None:
            warning = job.get("warning")
            if warning and warning not in printed_warnings:
                printed_warnings.add(warning)
                output.print_warnings([warning])
            progress = job["progress"]
            update_progress(
                progress["stage"], progress["fraction"], progress.get("remaining_seconds")
            )

        return client.wait(job_id, timeout, report_progress)


def find_job_model(client: Client, job: Document) -> Document | None:
    """Return the model of `job`, or None if it has none or the model was deleted."""
    try:
        return client.model(job["model"]) if job["model"] else None
    except KernmillError as error:
        if error.status != 404:
            raise
        return None
