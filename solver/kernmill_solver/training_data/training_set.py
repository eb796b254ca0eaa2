"""Training rows encoded as a matrix."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from kernmill_solver.common.types import Matrix
from kernmill_solver.kernels.cpu.fingerprints import hash_rows
from kernmill_solver.model.decision import DecisionRule, LogLink
from kernmill_solver.model.features import FeaturePipeline
from kernmill_solver.preprocessing.encoder import Encoder, build_fit_context
from kernmill_solver.preprocessing.fit_context import FitContext, Supervision
from kernmill_solver.spec import JobSpec
from kernmill_solver.tables import Table
from kernmill_solver.targets.regression import clip_target_outliers, transform_targets
from kernmill_solver.targets.targets import Targets
from kernmill_solver.training_data.kernel_builder import KernelBuilder
from kernmill_solver.training_data.resolved_job import ResolvedJob

# Under `robust`, a log model predicts at most this multiple of the largest training target.
_MAX_EXTRAPOLATION = 1.2


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Rows of a job, encoded by preprocessing that was fitted without any held-out row.

    Parameters
    ----------
    job : ResolvedJob
    spec : JobSpec
        The job's spec, with the defaults that depend on these rows and any `with_spec` updates.
    kernel_builder : KernelBuilder
        Holds the encoded matrix.
    targets : Targets
        In the target's units, with gross outliers clipped. `fit_targets` are transformed.
    class_weights : ndarray of shape (n_classes,) or None
    rows : ndarray of shape (n_rows,) or None
        The indices of the rows in the job's data, or None for all of them.
    """

    job: ResolvedJob
    spec: JobSpec
    kernel_builder: KernelBuilder
    targets: Targets
    class_weights: np.ndarray | None
    rows: np.ndarray | None = None

    @staticmethod
    def from_job(job: ResolvedJob, rows: np.ndarray | None = None) -> "TrainingSet":
        """Fit the preprocessing on the indices `rows`, by default all rows, and encode them."""
        spec, table, targets = job.spec, job.data.table, job.data.targets
        gram_columns = job.gram_columns
        if rows is not None:
            table, targets = table.take(rows), targets.take(rows)
            gram_columns = {
                dataset: [names[row] for row in rows] for dataset, names in gram_columns.items()
            }
        targets = clip_target_outliers(targets, spec)
        fit_targets = transform_targets(targets, spec)
        if spec.task == "regression" and spec.epsilon is None:
            spec = spec.model_copy(update={"epsilon": 0.1 * float(fit_targets.values.std())})
        encoder, encoded = None, None
        if job.feature_names:
            context = _build_fit_context(table, job.feature_names, fit_targets, spec)
            encoder = Encoder.from_context(context)
            encoded = encoder.transform_training(context)
        features = FeaturePipeline(encoder, gram_columns)
        X = features.append_kernel_values(encoded, table)
        kernel_builder = KernelBuilder(job, features, X, np.arange(len(targets)))
        return TrainingSet(job, spec, kernel_builder, targets, job.class_weights, rows)

    @property
    def X(self) -> Matrix:
        return self.kernel_builder.X

    @property
    def features(self) -> FeaturePipeline:
        return self.kernel_builder.features

    def transform_rows(self) -> Matrix:
        """Encode these rows as rows to predict are, for comparisons with those.

        `X` may differ from the result: it can have rounded values and cross-fitted encodings.
        """
        if not self.job.spec.rounds_training_rows:
            return self.X
        table = self.job.data.table
        return self.features.transform(table if self.rows is None else table.take(self.rows))[0]

    def compute_row_hashes(self, X: Matrix | None = None) -> np.ndarray:
        """Return the hashes that identify these rows in a holdout. `X` is `transform_rows()`."""
        X = self.transform_rows() if X is None else X
        return self.kernel_builder.get_row_hashes() if X is self.X else hash_rows(X)

    @cached_property
    def fit_targets(self) -> Targets:
        """The targets that the machine is fitted to: their logarithms, if the spec says so."""
        return transform_targets(self.targets, self.spec)

    def build_decision_rule(self) -> DecisionRule:
        """Return the rule that inverts `fit_targets`, with no calibration or mean correction."""
        targets, offset = self.targets, self.spec.target_offset
        if offset is None:
            return DecisionRule(targets.task, targets.n_classes)
        # The bounds are rounded, because the extremes are the targets of single rows.
        minimum, maximum = targets.values.min(), targets.values.max()
        link = LogLink(offset)
        if offset > 0 and minimum >= 0:
            link = replace(link, min_prediction=float(f"{minimum / 2:.1g}"))
        if self.spec.scale == "robust" and maximum > 0:
            link = replace(link, max_prediction=float(f"{_MAX_EXTRAPOLATION * maximum:.2g}"))
        return DecisionRule(targets.task, log_link=link)

    @cached_property
    def weighted_targets(self) -> Targets:
        """`fit_targets`, with each row's weight multiplied by the weight of its class."""
        class_weights = self.class_weights
        if self.spec.class_weight == "balanced":
            totals = self.targets.sum_weights_by_class()
            class_weights = totals.mean() / totals
        if class_weights is None:
            return self.fit_targets
        weights = self.targets.weights * class_weights[self.targets.values]
        return replace(self.targets, weights=weights)

    def select_rows(self, rows: np.ndarray) -> "TrainingSet":
        """Return the rows at the indices `rows`, without refitting the preprocessing."""
        kernel_builder = self.kernel_builder.select_rows(rows)
        job_rows = rows if self.rows is None else self.rows[rows]
        return replace(
            self, kernel_builder=kernel_builder, targets=self.targets.take(rows), rows=job_rows
        )

    def select_classes(self, classes: np.ndarray) -> "TrainingSet":
        """Return the rows of the sorted class indices `classes`, which are renumbered from 0."""
        subset = self.select_rows(np.flatnonzero(np.isin(self.targets.values, classes)))
        values = np.searchsorted(classes, subset.targets.values)
        targets = replace(subset.targets, values=values, n_classes=len(classes))
        class_weights = None if self.class_weights is None else self.class_weights[classes]
        return replace(subset, targets=targets, class_weights=class_weights)

    def with_spec(self, **updates: Any) -> "TrainingSet":
        """Return the same encoded rows with `updates` applied to the spec."""
        return replace(self, spec=self.spec.model_copy(update=updates))


def _build_fit_context(
    table: Table, names: list[str], targets: Targets, spec: JobSpec
) -> FitContext:
    supervision = None
    if spec.uses_target_encoding:
        supervision = Supervision(
            targets.values, targets.n_classes, targets.weights, targets.groups
        )
    return build_fit_context(
        table, names, spec.scale, spec.requires_non_negative, spec.rounds_training_rows, supervision
    )
