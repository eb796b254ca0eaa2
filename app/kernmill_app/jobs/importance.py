"""Permutation importance on a stored dataset, of which only a sample is held in memory."""

from functools import partial

from sqlalchemy import Engine

from kernmill_app.jobs.dataset_samples import MAX_SAMPLE_CELLS, map_table, open_sample
from kernmill_app.store.repositories import datasets, models
from kernmill_solver.common.errors import InputError
from kernmill_solver.common.progress import ProgressCallback
from kernmill_solver.evaluation.permutation_importance import (
    compute_permutation_importance,
    read_importance_inputs,
)
from kernmill_solver.model.explanation_data import PermutationImportance
from kernmill_solver.model.model import Model


def validate_importance_inputs(
    engine: Engine, model_id: str, model: Model, dataset_id: str, metric: str | None
) -> None:
    """Raise the input errors of `compute_importance`, without predicting any row."""
    training_hashes = models.get_metadata(engine, model_id)["lineage"]["datasets"].values()
    if datasets.get_hashes(engine, [dataset_id]).get(dataset_id) in training_hashes:
        raise InputError(
            "dataset: the model was trained on this same file. Hold out other rows, or train "
            'again with "importance": true.',
            "holdout_leak",
            "dataset",
        )
    with open_sample(engine, dataset_id, MAX_SAMPLE_CELLS) as table:
        read_importance_inputs(model, table, metric, partial(map_table, engine))


def compute_importance(
    engine: Engine,
    model: Model,
    dataset_id: str,
    metric: str | None,
    repeats: int,
    max_cells: int = MAX_SAMPLE_CELLS,
    monitor: ProgressCallback | None = None,
) -> PermutationImportance:
    """Permute each column `repeats` times, in a sample of about `max_cells` cells at most.

    `monitor` is called before each batch of predictions, and cancels by raising.
    """
    with open_sample(engine, dataset_id, max_cells) as table:
        return compute_permutation_importance(
            model, table, metric, repeats, partial(map_table, engine), monitor
        )
