"""Response bodies of the model routes."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from kernmill_app.api.schemas.common import LabelValue


class Solution(BaseModel):
    model_config = ConfigDict(extra="allow")

    objective: float | None
    duality_gap: float | None
    converged: bool
    strategy: str | None = Field(None, description="The optimization method that ran.")
    device: str = Field("cpu", description="The device of the final fit: `cpu` or `cuda`.")
    centers: int | Literal["all"] = Field(
        "all", description="The number of Nyström centers, or `all` for the exact fit."
    )
    support_vectors: int


class Lineage(BaseModel):
    dataset: str
    sha256: str | None = Field(
        description="The SHA-256 of `dataset`. Null for a model imported from a 0.1 file."
    )
    datasets: dict[str, str] = Field(description="The SHA-256 of each training dataset, by id.")
    seed: int
    version: str
    tags: dict[str, str]


class StoredModel(BaseModel):
    model_config = ConfigDict(extra="allow")

    id: str
    task: str
    classes: list[LabelValue] | None
    threshold: float | None = Field(
        description="The probability of `classes[1]` above which it is predicted."
    )
    positive_class: LabelValue | None = Field(
        None, description="The one of two classes that precision, recall and F1 refer to."
    )
    decision_threshold: float | None = Field(
        None, description="The probability of `positive_class` above which it is predicted."
    )
    max_coverage: float | None = Field(
        None, description="The largest `coverage` of a prediction. Null if there are no intervals."
    )
    spec: dict[str, Any]
    solution: Solution
    metrics: dict[str, Any] | None
    warnings: list[str]
    lineage: Lineage
    job: str | None
    size: int = Field(description="The size of the model file in bytes.")
    created_at: datetime


class KernelWeight(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str
    type: str
    columns: list[str] | str | None
    weight: float
    share: float
