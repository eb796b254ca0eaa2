"""The description of a model's training. Pydantic validates it when it comes from a file."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, FiniteFloat, StrictBool, StrictInt, StrictStr

from kernmill_solver import __version__
from kernmill_solver.spec import MAX_LIST, MAX_VIEWS, JobSpec, Name

Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class SolutionSummary(BaseModel):
    """The result of the final fit.

    Attributes
    ----------
    objective, duality_gap : float
    converged : bool
    strategy : str or None
        The name of the optimization method that ran. None if the model file lacks it.
    device : {"cpu", "cuda"}
        The device that computed the fit.
    centers : "all" or int
        The number of Nyström centers, or "all" for the exact fit.
    """

    objective: FiniteFloat
    duality_gap: FiniteFloat
    converged: bool
    strategy: str | None = Field(default=None, max_length=200)
    device: str = Field(default="cpu", max_length=200)
    centers: Literal["all"] | StrictInt = "all"

    def to_json(self) -> dict[str, Any]:
        """Return the fields under their names in a model file and in the API."""
        return {
            "objective": self.objective,
            "duality_gap": self.duality_gap,
            "converged": self.converged,
            "strategy": self.strategy,
            "device": self.device,
            "centers": self.centers,
        }


class ModelMetadata(BaseModel):
    """What a model records about its training. Field names are keys of the model file's header.

    Attributes
    ----------
    spec : JobSpec
        The job spec, with every default and searched value filled in.
    labels : list
        The classes; [-1, 1] for one-class models; empty for regression.
    solution : SolutionSummary
    metrics : dict or None
        The result of the evaluation.
    warnings : list of str
    leaderboard : list of dict
        The candidates of the search.
    scored_ids : list of str or None
        The id of each held-out row, if the job has an id column.
    version : str
        The release that trained the model.
    datasets : dict of str to str
        The SHA-256 of each stored dataset that the model was trained on.
    last_time : float or None
        The latest value of the spec's `time` column among the training rows.
    """

    spec: JobSpec
    labels: list[StrictBool] | list[StrictInt] | list[FiniteFloat] | list[StrictStr]
    solution: SolutionSummary
    metrics: dict[str, Any] | None
    warnings: list[str]
    leaderboard: list[dict[str, Any]]
    scored_ids: list[str | None]
    version: str = __version__
    datasets: dict[Name, Sha256] = Field(default={}, max_length=1 + MAX_VIEWS + MAX_LIST)
    last_time: FiniteFloat | None = None

    def to_header(self) -> dict[str, Any]:
        """Return the fields that go in the JSON header of a model file."""
        return {
            "spec": self.spec.model_dump(),
            "labels": self.labels,
            "solution": self.solution.to_json(),
            "metrics": self.metrics,
            "warnings": self.warnings,
            "leaderboard": self.leaderboard,
            "scored_ids": self.scored_ids,
            "version": self.version,
            "datasets": self.datasets,
            "last_time": self.last_time,
        }
