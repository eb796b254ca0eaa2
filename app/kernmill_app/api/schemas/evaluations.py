"""The request body of the evaluation route."""

from pydantic import Field

from kernmill_app.api.schemas.common import PRINTABLE_PATTERN, RequestBody


class EvaluationRequest(RequestBody):
    dataset: str = Field(
        max_length=200,
        pattern=PRINTABLE_PATTERN,
        description="A dataset with the model's columns. Without the target, it gives only drift.",
    )
