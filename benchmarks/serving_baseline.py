"""The baselines of the serving benchmarks: async FastAPI routes, with no API keys."""

import os
from typing import Any

import numpy as np
from fastapi import FastAPI
from pydantic import BaseModel
from sklearn.svm import SVC

GAMMA, C = 1 / 60, 10.0


def make_training_set(n_rows: int = 208, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Generate data of Sonar's shape: 60 features, and about 150 support vectors at 208 rows."""
    rng = np.random.default_rng(seed)
    y = rng.choice([-1, 1], n_rows)
    return (rng.normal(size=(n_rows, 60)) + 0.2 * y[:, None]).round(4), y


class BaselineRequest(BaseModel):
    rows: list[list[float]]


class BaselineResponse(BaseModel):
    predictions: list[int]
    scores: list[float]


def create_app() -> FastAPI:
    app = FastAPI()
    model = SVC(C=C, gamma=GAMMA).fit(*make_training_set())

    @app.post("/predict")
    async def predict(body: BaselineRequest) -> BaselineResponse:
        scores = model.decision_function(np.array(body.rows))
        return BaselineResponse(
            predictions=np.where(scores > 0, 1, -1).tolist(), scores=scores.tolist()
        )

    return app


class MixedRowsRequest(BaseModel):
    rows: list[list[Any]]


def create_catboost_app() -> FastAPI:
    """Serve the model file that the environment variable CATBOOST_MODEL names."""
    from catboost import CatBoost

    app, model = FastAPI(), CatBoost().load_model(os.environ["CATBOOST_MODEL"])
    prediction_type = "Probability" if len(model.classes_) else "RawFormulaVal"

    @app.post("/predict")
    async def predict(body: MixedRowsRequest) -> dict[str, list]:
        return {"predictions": model.predict(body.rows, prediction_type, thread_count=1).tolist()}

    return app
