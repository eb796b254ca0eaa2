"""A job's promotion: run the gate, and move the alias if the new model passes.

No failure of the gate fails the job, because its model may have taken hours to train.
"""

import logging
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import OperationalError

from kernmill_app.core.errors import NotFound
from kernmill_app.store.repositories import aliases, keys, models
from kernmill_solver.common.errors import InputError
from kernmill_solver.evaluation.gate import evaluate_gate
from kernmill_solver.model.model import Model
from kernmill_solver.spec import PromoteSpec
from kernmill_solver.tables import Table

log = logging.getLogger(__name__)


class PendingPromotion:
    """The gate's result for a new model, which is recomputed if the alias moves meanwhile.

    Parameters
    ----------
    engine : Engine
        The database from which to load the alias's model.
    promote_spec : PromoteSpec
    new_model : Model
    load_table : callable
        Loads a dataset by id.

    Attributes
    ----------
    result : dict
        The job's `gate` document, without `promoted`.
    """

    def __init__(
        self,
        engine: Engine,
        promote_spec: PromoteSpec,
        new_model: Model,
        load_table: Callable[[str], Table],
    ) -> None:
        self.promote_spec = promote_spec
        self.result: dict[str, Any] = {}
        self._engine, self._new_model, self._load_table = engine, new_model, load_table
        self._needs_retry = True

    def update_result(self, current_model_id: str | None) -> None:
        """Compare the new model with `current_model_id`, unless `result` already does."""
        if not self._needs_retry and self.result["current_model"] == current_model_id:
            return
        try:
            comparison, self._needs_retry = self._compare_models(current_model_id), False
        except Exception as error:
            comparison = {"verdict": "inconclusive", "passes": False, "reason": _log_failure(error)}
            self._needs_retry = isinstance(error, OperationalError | OSError)
        alias_name = self.promote_spec.alias
        self.result = {"alias": alias_name, "current_model": current_model_id, **comparison}

    def _compare_models(self, current_model_id: str | None) -> dict[str, Any]:
        spec, current_model = self.promote_spec, None
        if current_model_id is not None:
            current_model = models.load_model(
                self._engine, models.get_model(self._engine, current_model_id)
            )
        return evaluate_gate(
            self._new_model,
            current_model,
            self._load_table(spec.dataset),
            spec.metric,
            spec.margin,
            self._load_table,
            spec.min_value,
        ).to_json()


def _log_failure(error: Exception) -> str:
    """Log `error` if it is unexpected, and return the gate's `reason` for it."""
    if isinstance(error, InputError | NotFound):
        return f"The gate could not compare the models. {error}"
    log.error("The gate failed", exc_info=error)
    return f"The gate failed with {type(error).__name__}. The worker's log has the traceback."


def run_gate(
    engine: Engine,
    promote_spec: PromoteSpec,
    new_model: Model,
    load_table: Callable[[str], Table],
) -> PendingPromotion:
    """Run the gate. It can be slow, so it precedes the transaction that acts on its result."""
    pending_promotion = PendingPromotion(engine, promote_spec, new_model, load_table)
    while True:
        alias = aliases.find_alias(engine, promote_spec.alias)
        current_model_id = alias["model"] if alias else None
        if (
            pending_promotion.result
            and pending_promotion.result["current_model"] == current_model_id
        ):
            return pending_promotion
        pending_promotion.update_result(current_model_id)


def apply_gate_result(
    connection: Connection, pending_promotion: PendingPromotion, job: dict[str, Any], model_id: str
) -> dict[str, Any]:
    """Move the alias in the transaction that stores the model, and return the job's `gate`."""
    alias_name = pending_promotion.promote_spec.alias
    alias = aliases.lock_alias(connection, alias_name)
    if keys.is_revoked(connection, job["key_id"]):
        reason = "The API key that submitted this job has been revoked."
    elif aliases.is_job_superseded(connection, alias_name, job["id"], job["alias_move"]):
        reason = (
            "The alias was moved after this job was submitted, directly or by a newer job, so it "
            "was left as it is."
        )
    else:
        # This recomputes only if an older job promoted, or storage failed, after `run_gate`.
        pending_promotion.update_result(alias["model"] if alias else None)
        reason = pending_promotion.result["reason"]
    if reason is None:
        aliases.promote_model(connection, alias_name, model_id, job["key_name"], job["id"])
    return {**pending_promotion.result, "promoted": reason is None, "reason": reason}
