"""Training sets and models of data frames."""

import io

import kernmill
from kernmill_solver.pipeline.train import train_model
from kernmill_solver.readers import read_dataframe
from kernmill_solver.spec import parse_spec
from kernmill_solver.training_data.resolved_job import resolve_job
from kernmill_solver.training_data.training_set import TrainingSet
from tests.solver.local_jobs import SINGLE_FIT
from tests.solver.model.helpers import serialize_model


def build_training_set(frame, **fields):
    spec = parse_spec({"dataset": "main", "target": "y", **fields})
    return TrainingSet.from_job(resolve_job(spec, lambda _: read_dataframe(frame)))


def train_and_reload(frame, kernel=None, **fields):
    """Train one kernel or else the default job, and return the model as loaded from its file."""
    defaults = {"dataset": "main", "target": "y"}
    if kernel:
        defaults |= {"kernels": [{"type": kernel}], "C": 1}
    model = train_model(parse_spec(defaults | SINGLE_FIT | fields), lambda _: read_dataframe(frame))
    return kernmill.load(io.BytesIO(serialize_model(model)))
