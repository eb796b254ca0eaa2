"""Query parameters, request bodies and response bodies of the explanation routes."""

from typing import Generic, Literal

from pydantic import BaseModel, Field

from kernmill_app.api.schemas.common import (
    PRINTABLE_PATTERN,
    ItemT,
    LabelValue,
    Listing,
    RequestBody,
)
from kernmill_app.api.schemas.predictions import RowsQuery
from kernmill_solver.explain.explanation import Units
from kernmill_solver.explain.term_groups import GroupBy
from kernmill_solver.spec import MetricName

ImportanceMethod = Literal["contributions", "permutation"]

CLASS_DESCRIPTION = "The class that a positive value favors."
_UNITS_DESCRIPTION = "Of the score and its parts. With `log_target`, a prediction is not its score."


class ExplainQuery(RowsQuery):
    format: Literal["json", "csv", "npz"] | None = Field(  # type: ignore[assignment]
        None, description="The response format, as for a prediction. `npz` is fastest."
    )
    by: GroupBy | None = Field(None, description="By default, `column` if the model allows it.")
    top: int | None = Field(
        None, ge=1, lt=2**31, description="Return only this many largest contributions per row."
    )
    label: str | None = Field(None, alias="class", description=CLASS_DESCRIPTION)
    support_vectors: int = Field(
        0, ge=0, le=100, description="List this many for each row. Requires the role `train`."
    )


class Offers(BaseModel):
    model: str
    additive: bool = Field(description="Whether it is a sum of one curve for each column.")
    by: GroupBy = Field(description="The default grouping of contributions.")
    ensemble: bool
    importance: ImportanceMethod | None


class _ClassPairFields(BaseModel):
    label: LabelValue | None = Field(alias="class", description=CLASS_DESCRIPTION)
    against: LabelValue | None


class _ModelListing(Listing[ItemT], Generic[ItemT]):
    model: str
    total: int


class SupportVector(BaseModel):
    row: int | None = Field(description="The 1-based row in the dataset. Null in older models.")
    label: LabelValue | None
    influence: float
    values: dict[str, LabelValue | None]


class RowExplanation(_ClassPairFields):
    prediction: LabelValue
    score: float = Field(description="`base`, plus the contributions, plus `rest`.")
    base: float
    contributions: dict[str, float]
    rest: float = Field(description="The sum of the contributions that `top` omitted.")
    words: dict[str, dict[str, float]] = Field(
        {}, description="For each text column, the words that make up most of its contribution."
    )
    support_vectors: list[SupportVector] = []


class Background(BaseModel):
    rows: int
    of: Literal["training rows", "support vectors", "zeros"]
    columns: Literal["independent"] = Field(
        description="Each absent column takes its value from a row of its own."
    )


class Explanations(BaseModel):
    model: str
    by: GroupBy
    background: Background | None = Field(
        description="What contributions by column, which are Shapley values, are relative to."
    )
    units: Units = Field(description=_UNITS_DESCRIPTION)
    target_offset: float | None = Field(
        description="With `log_target`, a score is ln(prediction + target_offset)."
    )
    explanations: list[RowExplanation]
    warnings: list[str]


class Density(BaseModel):
    edges: list[float] | list[str] | None = Field(
        description="Bin edges. Null if each x has its own share."
    )
    shares: list[float]


class OffCurve(BaseModel):
    y: float
    share: float


class Curve(BaseModel):
    column: str
    type: str
    unit: str
    importance: float
    x: list[LabelValue]
    y: list[float]
    density: Density
    missing: OffCurve
    other: OffCurve | None = Field(description="For a category: any level that is not in `x`.")


class Sample(BaseModel):
    rows: int
    of: Literal["training rows", "support vectors"]


class Curves(_ModelListing[Curve], _ClassPairFields):
    base: float
    units: Units = Field(description=_UNITS_DESCRIPTION)
    sample: Sample = Field(description="The rows that the densities are computed from.")


class Stump(BaseModel):
    column: str
    feature: str = Field(description="`value`, `missing`, `level`, or a cycle such as `year sin`.")
    level: str | None
    low: float | None
    high: float | None
    direction: Literal[-1, 1]
    weight: float
    missing: float = Field(description="The feature's value for a missing cell.")


class Ensemble(_ModelListing[Stump], _ClassPairFields):
    bias: float
    units: Units = Field(description=_UNITS_DESCRIPTION)


class Importance(BaseModel):
    column: str
    importance: float
    interval: list[float] | None
    score_change: float | None = Field(
        description="The mean change in a score when the column is permuted."
    )
    relevance: float | None = Field(
        None, description="The column's share of the kernels' scales. Absent if they have none."
    )


class ViewImportance(BaseModel):
    view: str
    importance: float
    interval: list[float]
    score_change: float


class ViewImportances(BaseModel):
    metric: str
    rows: int
    items: list[ViewImportance]


class Importances(_ModelListing[Importance]):
    method: ImportanceMethod
    metric: str | None
    rows: int
    views: ViewImportances | None = Field(
        None, description="Held-out permutation importance by view. Absent for a job with no views."
    )


class SupportVectors(_ModelListing[SupportVector]):
    pass


class ImportanceRequest(RequestBody):
    dataset: str = Field(
        max_length=200,
        pattern=PRINTABLE_PATTERN,
        description="A dataset that has the target column.",
    )
    metric: MetricName | None = Field(None, description="By default, the model's metric.")
    repeats: int = Field(3, ge=1, le=10, strict=True, description="Permutations per column.")
