"""Evaluation of a stored model on a stored dataset."""

from functools import partial
from typing import Any

from sqlalchemy import Engine

from kernmill_app.jobs.dataset_samples import MAX_SAMPLE_CELLS, map_table, open_sample
from kernmill_solver.evaluation.monitoring import evaluate_model, read_labeled_rows
from kernmill_solver.kernels.operator import CancellationCheck
from kernmill_solver.model.model import Model
from kernmill_solver.tables import Table
from kernmill_solver.training_data.views import align_to_training_schema


def validate_evaluation_inputs(engine: Engine, model: Model, dataset_id: str) -> None:
    """Raise the input errors of `evaluate_on_dataset` that a sample of the rows shows."""
    with open_sample(engine, dataset_id, MAX_SAMPLE_CELLS) as table:
        read_labeled_rows(model, _align_table(engine, model, table))


def evaluate_on_dataset(
    engine: Engine, model: Model, dataset_id: str, check_cancelled: CancellationCheck
) -> dict[str, Any]:
    """Return the result of an evaluation job, without its `model`."""
    table = _align_table(engine, model, map_table(engine, dataset_id))
    return {"dataset": dataset_id, **evaluate_model(model, table, check_cancelled)}


def _align_table(engine: Engine, model: Model, table: Table) -> Table:
    load_table = partial(map_table, engine)
    return align_to_training_schema(table, model.spec, model.schema, load_table, "dataset")
