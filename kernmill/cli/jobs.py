"""`kernmill jobs`."""

from pathlib import Path
from typing import Annotated

import typer

from kernmill.cli import output, report
from kernmill.cli.connection import open_client
from kernmill.cli.options import (
    DatasetOption,
    DryRunOption,
    JsonOption,
    LimitOption,
    NoWaitOption,
    SummaryOption,
    TagsOption,
    create_group,
    parse_tags,
)
from kernmill.cli.submission import (
    find_job_model,
    follow_job,
    print_dry_run,
    read_spec,
)


def list_jobs(
    status: Annotated[
        str | None, typer.Option(help="queued, running, succeeded, failed or cancelled.")
    ] = None,
    dataset: DatasetOption = None,
    tags: TagsOption = None,
    limit: LimitOption = None,
    as_json: JsonOption = False,
) -> None:
    """List jobs."""
    fields = ("id", "status", "progress.stage", "model", "gate.verdict", "created_at")
    with open_client(as_json) as client:
        items = client.jobs(parse_tags(tags), status=status, dataset=dataset)
        output.print_list(items, as_json, limit, fields)


jobs = create_group("Submit, follow, cancel and delete training jobs.", list_jobs)


@jobs.command("submit")
def submit_job(
    spec: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A JSON job spec.")],
    idempotency_key: Annotated[
        str | None, typer.Option(help="Submissions with the same key return the same job.")
    ] = None,
    no_wait: NoWaitOption = False,
    dry_run: DryRunOption = False,
    summary: SummaryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Submit a complete spec that names uploaded datasets. Exit codes are those of `train`."""
    document = read_spec(spec)
    if idempotency_key and not (idempotency_key.isascii() and idempotency_key.isprintable()):
        raise typer.BadParameter("expected printable ASCII", param_hint="--idempotency-key")
    with open_client(as_json) as client:
        if dry_run:
            print_dry_run(client.dry_run(document), as_json)
            return
        job = client.submit(document, idempotency_key)
        follow_job(
            client,
            job,
            wait=not no_wait,
            as_json=as_json,
            summary_path=summary,
            cancel_on_interrupt=True,
        )


@jobs.command("get")
def get_job(id: str, as_json: JsonOption = False) -> None:
    """Show a job's current state."""
    with open_client(as_json) as client:
        job = client.job(id)
        if as_json:
            output.print_json(job)
        else:
            report.print_result(job, find_job_model(client, job))


@jobs.command("wait")
def wait_for_job(
    id: str,
    timeout: Annotated[float | None, typer.Option(min=0, help="Seconds to wait.")] = None,
    summary: SummaryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Wait for a job to finish. Exit codes are those of `train`."""
    with open_client(as_json) as client:
        job = client.job(id)
        follow_job(client, job, wait=True, as_json=as_json, summary_path=summary, timeout=timeout)


@jobs.command("cancel")
def cancel_job(id: str, as_json: JsonOption = False) -> None:
    """Cancel a job."""
    with open_client(as_json) as client:
        output.print_document(client.cancel(id), as_json, ("id", "status"))


@jobs.command("delete")
def delete_job(id: str, as_json: JsonOption = False) -> None:
    """Delete a finished job. Its model is not deleted."""
    with open_client(as_json) as client:
        client.delete_job(id)
    output.print_deleted(id, as_json)
