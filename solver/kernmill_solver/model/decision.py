"""Converts the outputs of a kernel machine to scores, predictions and probabilities."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from scipy.special import expit

from kernmill_solver.common.errors import InputError
from kernmill_solver.jit.decorators import compile_cached
from kernmill_solver.model.intervals import ConformalIntervals
from kernmill_solver.spec import Task
from kernmill_solver.targets.targets import Targets

_MAX_BATCH_CELLS = 2**21


@dataclass(slots=True)
class EncodedPrediction:
    """Predictions with class indices in place of labels.

    Attributes
    ----------
    predicted : ndarray of shape (n_rows,)
        Indices into the sorted classes, or values for regression.
    scores : ndarray of shape (n_rows,) or (n_rows, n_classes)
        Two-dimensional for three or more classes.
    probabilities : ndarray of shape (n_rows, n_classes) or None
    """

    predicted: np.ndarray
    scores: np.ndarray
    probabilities: np.ndarray | None = None

    @staticmethod
    def concatenate(batches: "list[EncodedPrediction]") -> "EncodedPrediction":
        """Concatenate the rows of `batches`."""
        probabilities = [each.probabilities for each in batches if each.probabilities is not None]
        return EncodedPrediction(
            np.concatenate([batch.predicted for batch in batches]),
            np.concatenate([batch.scores for batch in batches]),
            np.concatenate(probabilities) if probabilities else None,
        )


def check_finite_scores(scores: np.ndarray, first_row_index: int = 0) -> None:
    """Raise `InputError` if a score is not finite. `scores` start at row `first_row_index`."""
    is_finite = np.isfinite(scores)
    if not is_finite.all():
        row_number = first_row_index + np.nonzero(~is_finite)[0][0] + 1
        raise InputError(
            f"Row {row_number}: the score overflows. "
            "Rescale the row's feature values or set them to null."
        )


@cache
def get_class_pairs(n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the two classes of each one-vs-one problem. Its output is positive for the second."""
    first_classes, second_classes = np.triu_indices(n_classes, 1)
    return first_classes, second_classes


@cache
def get_problems_by_class(n_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's one-vs-one problems, and the sign of the output that favors it in each.

    Both arrays have shape (n_classes, n_classes − 1), in increasing order of the other class.
    """
    first_classes, second_classes = get_class_pairs(n_classes)
    problems = np.zeros((n_classes, n_classes), np.intp)
    problems[first_classes, second_classes] = np.arange(len(first_classes))
    problems += problems.T
    signs = 2 * np.tri(n_classes) - 1
    off_diagonal = ~np.eye(n_classes, dtype=bool)
    return problems[off_diagonal].reshape(n_classes, -1), signs[off_diagonal].reshape(n_classes, -1)


@compile_cached
def _compute_min_margins(outputs: np.ndarray, scores: np.ndarray) -> None:
    """Lower each class's score to its minimum margin over its class pairs, propagating NaN."""
    for row in range(len(outputs)):
        remaining = outputs[row]
        for first_class in range(scores.shape[1]):
            later, minimum = scores[row, first_class + 1 :], scores[row, first_class]
            for index in range(len(later)):
                margin = remaining[index]
                later[index] = margin if margin < later[index] or margin != margin else later[index]
                minimum = -margin if -margin < minimum or margin != margin else minimum
            scores[row, first_class], remaining = minimum, remaining[len(later) :]


@dataclass(frozen=True)
class LogLink:
    """Maps the output of a model of log(target + offset) to factor·exp(output) − offset.

    Attributes
    ----------
    offset : float
    factor : float
        exp(output) estimates a geometric mean, which this corrects to the mean.
    min_prediction : float or None
        Keeps the predictions of a positive target positive, despite the offset.
    max_prediction : float or None
        An exponential amplifies the error of an extrapolation, which this bounds.
    """

    offset: float = 0.0
    factor: float = 1.0
    min_prediction: float | None = None
    max_prediction: float | None = None

    def __post_init__(self) -> None:
        lower, upper = self.bounds
        if not (0 <= self.offset < np.inf and 0 < self.factor < np.inf and lower <= upper):
            raise ValueError("the offset, the factor or the bounds are invalid")

    @property
    def bounds(self) -> tuple[float, float]:
        lower, upper = self.min_prediction, self.max_prediction
        return -np.inf if lower is None else float(lower), np.inf if upper is None else float(upper)

    def invert(self, outputs: np.ndarray) -> np.ndarray:
        """Return `outputs` in the target's units."""
        with np.errstate(over="ignore"):  # `check_finite_scores` reports the row.
            return (self.factor * np.exp(outputs) - self.offset).clip(*self.bounds)


@dataclass(frozen=True)
class DecisionRule:
    """Combines one-vs-one outputs into class scores, and calibrates them.

    A class's score is its minimum margin against any other class. It is positive exactly when the
    class wins all of its pairs, and the prediction then agrees with one-vs-one voting.

    Attributes
    ----------
    task : {"classification", "regression", "one_class"}
    n_classes : int
        Zero unless the task is classification.
    slope : float or None
        Probabilities are sigmoid(slope·score + intercept) for two classes (Platt scaling), and
        softmax(slope·scores) for more. The slope is positive, so they are ordered as the scores
        are. None if the model is not calibrated.
    intercept : float
    log_link : LogLink or None
        Set if the machine models the logarithm of a regression target.
    cutoff : float
        The score above which the second of two classes is predicted.
    intervals : ConformalIntervals or None
        Set if a regression model has calibrated prediction intervals.
    """

    task: Task
    n_classes: int = 0
    slope: float | None = None
    intercept: float = 0.0
    log_link: LogLink | None = None
    cutoff: float = 0.0
    intervals: ConformalIntervals | None = None

    @property
    def n_problems(self) -> int:
        return max(1, self.n_classes * (self.n_classes - 1) // 2)

    @property
    def threshold(self) -> float | None:
        """The probability of the second of two classes above which it is predicted."""
        if self.slope is None or self.n_classes != 2:
            return None
        return float(expit(self.slope * self.cutoff + self.intercept))

    def compute_scores(self, outputs: np.ndarray) -> np.ndarray:
        """Return the scores for machine `outputs` of shape (n_rows, n_problems)."""
        if self.n_classes <= 2:
            return outputs[:, 0]
        scores = np.full((len(outputs), self.n_classes), np.inf)
        _compute_min_margins(np.require(outputs, np.float64, ("C", "W")), scores)
        return scores

    def compute_scores_in_batches(
        self, compute_outputs: Callable[[slice], np.ndarray], n_rows: int
    ) -> np.ndarray:
        """Return the scores of `n_rows` rows, holding the outputs of only one batch at a time."""
        if not n_rows:
            return self.compute_scores(np.empty((0, self.n_problems)))
        batch_size = max(1, _MAX_BATCH_CELLS // self.n_problems)
        spans = [slice(start, start + batch_size) for start in range(0, n_rows, batch_size)]
        return np.concatenate([self.compute_scores(compute_outputs(span)) for span in spans])

    def with_mean_correction(self, scores: np.ndarray, y_true: Targets) -> "DecisionRule":
        """Fit `log_link.factor`, if any, so that held-out `scores` predict `y_true`'s mean."""
        link = self.log_link
        if link is None:
            return self
        total, predicted_total = (
            float(y_true.weights @ (values + link.offset))
            for values in (y_true.values, replace(link, factor=1.0).invert(scores))
        )
        factor = total / predicted_total if 0 < predicted_total < np.inf else 1.0
        return replace(self, log_link=replace(link, factor=factor))

    def predict_from_scores(self, scores: np.ndarray) -> EncodedPrediction:
        """Return the predictions and probabilities for `scores`.

        For regression, both the returned predictions and scores are in the target's units.
        """
        if self.task == "regression":
            values = self.log_link.invert(scores) if self.log_link else scores
            return EncodedPrediction(values, values)
        if self.task == "one_class":
            return EncodedPrediction((scores >= 0).view(np.int8), scores)
        predicted = (scores > self.cutoff).view(np.int8) if scores.ndim == 1 else scores.argmax(1)
        if self.slope is None:
            return EncodedPrediction(predicted, scores)
        if scores.ndim == 1:
            slopes, intercepts = self._binary_coefficients
            probabilities = expit(scores[:, None] * slopes + intercepts)
        else:
            odds = np.exp(self.slope * (scores - scores.max(axis=1, keepdims=True)))
            probabilities = odds / odds.sum(axis=1, keepdims=True)
        return EncodedPrediction(predicted, scores, probabilities)

    @cached_property
    def _binary_coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """The slope and intercept of the logit of each of two classes."""
        signs = np.array([-1.0, 1.0])
        return signs * (self.slope or 0), signs * self.intercept
