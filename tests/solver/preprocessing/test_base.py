"""A transformer that is only defined and registered is trained, stored, exported and explained."""

import io
from dataclasses import dataclass

import numpy as np
import onnxruntime
import pandas as pd

import kernmill
from kernmill_solver.preprocessing import encoder
from kernmill_solver.preprocessing.base import FeatureGenerator, OutputColumn, read_floats
from tests.solver.explain.helpers import assert_close
from tests.solver.model.helpers import serialize_model


@dataclass
class AboveMeanIndicator(FeatureGenerator):
    type_name = "above_mean"
    n_outputs = 1
    features: list[str]
    mean: np.ndarray

    @classmethod
    def fit(cls, context):
        return cls(context.numeric_features[:1], context.mean[:1])

    def describe_outputs(self):
        return [OutputColumn(self.features[0], "above mean", "above mean", 0.0)]

    def transform(self, table, warnings, out=None):
        out = np.zeros((table.n_rows, 1)) if out is None else out
        out[:] = table.get_columns(self.features) > self.mean
        return out

    def to_onnx(self, graph, row, indices):
        if self.features[0] not in indices:
            return []
        value = graph.add_node("Gather", row, [indices[self.features[0]]])
        return [graph.cast_to_double(graph.add_node("Greater", value, self.mean))]

    def to_arrays(self):
        return {"mean": self.mean}

    @classmethod
    def from_arrays(cls, features, arrays):
        return cls(features, read_floats(arrays, "mean", 1))


def test_registered_generator_needs_no_other_change(monkeypatch):
    monkeypatch.setattr(encoder, "GENERATORS", [*encoder.GENERATORS, AboveMeanIndicator])
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 2)), columns=["a", "b"])
    y = 1.0 * (X.a > X.a.mean())
    fitted = kernmill.KernelRegressor(["linear", "stump"], C=10, epsilon=0.01).fit(X, y)
    model = kernmill.load(io.BytesIO(serialize_model(fitted.model_)))

    scores = model.predict(X).scores
    assert_close(scores, fitted.predict(X))
    session = onnxruntime.InferenceSession(model.to_onnx())
    assert_close(session.run(["scores"], {"input": X.to_numpy()})[0], scores)
    explanation = model.explain(X)
    assert explanation.names == ["a", "b"]
    assert_close(explanation.base + explanation.contributions.sum(axis=1), scores)
    strongest = max(model.ensemble()["items"], key=lambda stump: stump["weight"])
    assert (strongest["column"], strongest["feature"]) == ("a", "above mean")
