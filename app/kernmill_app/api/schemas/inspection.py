"""Response bodies that describe a model's inputs and its held-out performance."""

from typing import Annotated

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from kernmill_app.api.schemas.common import LabelValue

PlotSeries = dict[str, list[int | float]]


class Input(TypedDict):
    name: str
    type: str
    unit: Annotated[
        str, Field(description="The unit attached to the numbers in the file, such as %.")
    ]
    typical: Annotated[
        LabelValue | None, Field(description="The median, or the most frequent level.")
    ]
    categories: list[str] | None


class ClassCurves(BaseModel):
    label: LabelValue
    rows: int
    roc_auc: float
    average_precision: float
    roc: PlotSeries = Field(description="`false_positive_rate` and `true_positive_rate`.")
    precision_recall: PlotSeries = Field(description="`recall` and `precision`.")
    calibration: PlotSeries | None = Field(
        description="`predicted`, `observed` and `rows`, by bin."
    )


class RegressionPlots(BaseModel):
    points: PlotSeries = Field(
        description="`row`, `actual` and `predicted`, for a sample of the rows."
    )
    residuals: PlotSeries = Field(description="A histogram: `edges` and `rows`.")


class Diagnostics(BaseModel):
    model: str
    rows: int
    classes: list[ClassCurves] | None = Field(
        description="For a binary model, only the second class."
    )
    regression: RegressionPlots | None
    scores: PlotSeries | None = Field(description="One-class: a histogram, as `edges` and `rows`.")
