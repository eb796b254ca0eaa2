"""Query parameters, request body and response body of a prediction."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from kernmill_app.api.schemas.common import LabelValue, RequestBody
from kernmill_app.api.schemas.datasets import FileQuery
from kernmill_app.serving.prediction_writer import OutputOptions
from kernmill_solver.common.errors import InputError
from kernmill_solver.readers.options import FileFormat

_Cell = LabelValue | list[float | None] | None


class Rows(RequestBody):
    rows: list[list[_Cell] | dict[str, _Cell]]


class Predictions(BaseModel):
    model: str = Field(description="The id of the model that computed this response.")
    predictions: list[LabelValue | None] = Field(description="Null for a row with an error.")
    scores: list[float | None] | list[list[float] | None] | None
    probabilities: list[list[float] | None] | None
    intervals: list[list[float] | None] = Field(
        [], description="With `coverage`: the lower and upper bound for each row."
    )
    errors: list[str | None] = Field(
        [], description="With `mark_invalid`: why each row is invalid, or null if it is valid."
    )
    warnings: list[str]


class RowsQuery(FileQuery):
    """The query parameters that predictions and explanations share."""

    format: Literal["json", "csv"] | None = Field(
        None, description="The response format. By default JSON, unless `Accept` is text/csv."
    )
    file_format: FileFormat | None = Field(None, description="The format of the uploaded file.")
    keep: list[str] = Field(
        [],
        max_length=100,
        description="An input column to copy to a CSV or Parquet response. Repeatable.",
    )

    def is_csv_requested(self, accept_header: str) -> bool:
        """Return whether to respond with CSV. Raise InputError if `keep` has no effect."""
        if self.format:
            is_csv = self.format == "csv"
        else:
            is_csv = "csv" in accept_header and "json" not in accept_header
        if self.keep and not is_csv and str(self.format) != "parquet":
            raise InputError(
                "keep: requires a CSV response (format=csv). Other formats are in row order.",
                field="keep",
            )
        return is_csv

    def _get_option_values(self) -> dict[str, Any]:
        return {**super()._get_option_values(), "format": self.file_format}


class PredictQuery(RowsQuery):
    format: Literal["json", "csv", "parquet"] | None = Field(  # type: ignore[assignment]
        None, description="The response format. By default JSON, unless `Accept` is text/csv."
    )
    mark_invalid: bool = Field(
        False, description="Predict the valid rows, and give each invalid row an error."
    )
    escape_formulas: bool = Field(
        True, description="In CSV, put `'` before text that a spreadsheet would run as a formula."
    )
    include_model: bool = Field(
        False, description="In CSV, add the column `model`, which Parquet always has."
    )

    coverage: float | None = Field(
        None, gt=0, lt=1, description="For regression, add intervals that cover this share of rows."
    )

    def to_output_options(self, accept_header: str) -> OutputOptions:
        return OutputOptions(
            "csv" if self.is_csv_requested(accept_header) else self.format or "json",
            self.keep,
            self.mark_invalid,
            self.escape_formulas,
            self.include_model,
            self.coverage,
        )
