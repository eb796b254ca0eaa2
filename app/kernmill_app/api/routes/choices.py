"""Lists the valid values of job and upload options, so that clients need not hard-code them."""

from typing import Any, get_args

from fastapi import APIRouter

from kernmill_app.api.dependencies.access import PREDICT
from kernmill_app.api.schemas.jobs import Choices
from kernmill_solver.kernels.definitions import KERNEL_DEFINITIONS
from kernmill_solver.metrics.registry import METRICS
from kernmill_solver.readers.options import FileFormat
from kernmill_solver.spec import JobSpec

router = APIRouter(prefix="/v1", tags=["jobs"])


@router.get("/choices", operation_id="get_choices", response_model=Choices, dependencies=[PREDICT])
def get_choices() -> Any:
    """Get the metrics, kernel types, scalings and file formats that this server supports."""
    return {
        "metrics": [
            {"name": metric.name, "task": metric.task, "lower_is_better": metric.sign < 0}
            for metric in METRICS.values()
        ],
        "kernels": [*KERNEL_DEFINITIONS],
        "scales": get_args(JobSpec.model_fields["scale"].annotation),
        "formats": get_args(FileFormat),
    }
