"""Response bodies of the job routes. The request body is `kernmill_solver.spec.JobSpec`."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from kernmill_app.api.schemas.common import LabelValue
from kernmill_app.jobs.lifecycle import JobKind, JobStatus


class JobProgress(BaseModel):
    stage: str
    fraction: float
    remaining_seconds: float | None = Field(
        None, description="An estimate of a running job's time left. Null while it is unknown."
    )
    objective: float | None = None
    duality_gap: float | None = None
    leaderboard: list[dict[str, Any]] | None = None
    convergence: list[list[float]] = Field(
        [], description="[seconds, duality gap] pairs of the final fit."
    )


class JobError(BaseModel):
    code: str
    detail: str


class Gate(BaseModel):
    model_config = ConfigDict(extra="allow")

    alias: str
    current_model: str | None = Field(description="The model that the new one was compared with.")
    verdict: Literal["better", "worse", "inconclusive", "first"]
    difference: float | None = None
    interval: list[float | None] | None = None
    excluded_rows: int = Field(
        0, description="Holdout rows not scored because a model trained on them."
    )
    min_value: float | None = Field(None, description="The spec's `promote.min_value`.")
    baseline: dict[str, Any] | None = Field(
        None, description="The comparison with a constant prediction, if there is no `min_value`."
    )
    scores: dict[str, Any] | None = Field(
        None, description="Every metric of the new model on the holdout, with its interval."
    )
    positive_class: LabelValue | None = None
    detectable_margin: float | None = Field(
        None, description="The smallest difference in the metric that this holdout can show."
    )
    promoted: bool
    reason: str | None = Field(description="Why the alias did not move.")
    warnings: list[str] = []


class Job(BaseModel):
    id: str
    kind: JobKind
    status: JobStatus
    progress: JobProgress
    model: str | None = Field(description="The model that a training job stored.")
    result: dict[str, Any] | None = Field(
        None, description="The output of a job of another kind. Null in lists."
    )
    warning: str | None = Field(description="Set while no worker is available to start the job.")
    error: JobError | None
    attempts: int
    timings: dict[str, float] = Field(description="Seconds: queued, load, train, gate and total.")
    time_limit: float
    gate: Gate | None
    spec: dict[str, Any]
    submitted_by: str
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @classmethod
    def from_row(cls, row: Mapping[Any, Any]) -> Self:
        """Build the response from a row of the `jobs` table."""
        timings = dict(row["timings"] or {})
        for name, timestamp in (("queued", row["started_at"]), ("total", row["finished_at"])):
            if timestamp is not None:
                timings[name] = round(timestamp - row["created_at"], 6)
        progress = row["progress"] or {"stage": row["status"], "fraction": 0}
        if row["status"] != "running":
            progress = progress | {"remaining_seconds": None}
        return cls.model_validate(
            {**row, "timings": timings, "progress": progress, "submitted_by": row["key_name"]}
        )


class Memory(BaseModel):
    estimate_bytes: int = Field(description="The peak memory of the training process.")
    limit_bytes: int


class DryRun(BaseModel):
    spec: dict[str, Any] = Field(
        description="The spec with its defaults. Values that training selects are null."
    )
    rows: int = Field(description="The number of rows that have a target value.")
    features: int
    classes: list[LabelValue] | None
    kernels: int = Field(description="The maximum number of kernels in one fit.")
    memory: Memory
    warnings: list[str]


class MetricChoice(BaseModel):
    name: str
    task: str
    lower_is_better: bool


class Choices(BaseModel):
    metrics: list[MetricChoice]
    kernels: list[str]
    scales: list[str]
    formats: list[str]
