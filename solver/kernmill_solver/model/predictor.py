"""The three stages of a prediction: feature encoding, the kernel machine and the decision rule."""

from dataclasses import dataclass

from kernmill_solver.common.types import Matrix
from kernmill_solver.model.decision import DecisionRule, EncodedPrediction
from kernmill_solver.model.features import FeaturePipeline
from kernmill_solver.model.machine import KernelMachine


@dataclass(frozen=True)
class Predictor:
    """The part of a model that predicts. Each fold of an evaluation has its own."""

    features: FeaturePipeline
    machine: KernelMachine
    decision: DecisionRule

    def predict_encoded(self, X: Matrix) -> EncodedPrediction:
        """Predict the rows `X`, which `features.transform` has encoded."""
        decision, n_rows = self.decision, X.shape[0]
        if n_rows == 1 or (n_rows and decision.n_problems == 1):
            scores = decision.compute_scores(self.machine.compute_outputs(X))
        else:
            scores = decision.compute_scores_in_batches(
                lambda span: self.machine.compute_outputs(X[span]), n_rows
            )
        return decision.predict_from_scores(scores)
