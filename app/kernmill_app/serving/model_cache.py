"""The in-memory cache of one API process's models."""

import asyncio
from typing import NamedTuple, Self

from cachetools import LRUCache
from sqlalchemy import Engine, RowMapping

from kernmill_app.core.errors import NotFound
from kernmill_app.core.metrics import MODEL_LOAD_SECONDS
from kernmill_app.store.repositories import models
from kernmill_solver.explain.explainer import Explainer
from kernmill_solver.model.model import Model


class LoadedModel(NamedTuple):
    """A cached model.

    Attributes
    ----------
    id : str
        The model id.
    model : Model
        The deserialized model.
    row_cost_bytes : int
        The number of bytes that a prediction reads per row.
    size_bytes : int
        The memory of the model, excluding its explainer's tables.
    explainer : Explainer
        The model's explainer, which builds its tables on first use.
    alias : str or None
        The name that the request used, unless it used the id.
    """

    id: str
    model: Model
    row_cost_bytes: int
    size_bytes: int
    explainer: Explainer
    alias: str | None = None

    @classmethod
    def from_model(cls, model_id: str, model: Model) -> Self:
        return cls(model_id, model, model.predictor.machine.nbytes, model.nbytes, Explainer(model))

    def with_name(self, name: str) -> "LoadedModel":
        """Return the model as requested by `name`, which is its id or an alias."""
        return self if name == self.id else LoadedModel._make((*self[:-1], name))


def _get_total_bytes(loaded: LoadedModel) -> int:
    return loaded.size_bytes + loaded.explainer.nbytes


class ModelCache:
    """An LRU cache of models by id or alias. Use it only from the event loop.

    Models are immutable, so only the mapping from names to ids can become stale.

    Parameters
    ----------
    engine : Engine
        The database to load models from.
    capacity_bytes : int
        The limit on the models' total memory. A larger model is cached as the only entry.
    solver_ready : asyncio.Event
        Set once the solver is compiled. Loading waits for it.
    """

    def __init__(self, engine: Engine, capacity_bytes: int, solver_ready: asyncio.Event) -> None:
        self._engine = engine
        self._solver_ready = solver_ready
        self._ids_by_name: dict[str, str] = {}
        self._models_by_id: LRUCache[str, LoadedModel] = LRUCache(
            capacity_bytes, lambda loaded: min(_get_total_bytes(loaded), capacity_bytes)
        )
        self._load_tasks: dict[str, asyncio.Task[LoadedModel]] = {}

    def invalidate_names(self) -> None:
        """Discard the cached mapping from names to ids."""
        # A new dict, so that a lookup in progress writes its stale result to the old one.
        self._ids_by_name = {}

    def get_if_cached(self, name: str) -> LoadedModel | None:
        """Return the model whose id or alias is `name`, or None on a cache miss."""
        try:
            return self._models_by_id[self._ids_by_name[name]].with_name(name)
        except KeyError:
            return None

    async def get_or_load(self, name: str) -> LoadedModel:
        """Return the model whose id or alias is `name`, or raise `NotFound`."""
        while (loaded := self.get_if_cached(name)) is None:
            ids_by_name = self._ids_by_name
            row = await asyncio.to_thread(models.get_metadata, self._engine, name)
            model_id = row["id"]
            ids_by_name[name] = model_id
            if model_id in self._models_by_id:
                return self._models_by_id[model_id].with_name(name)
            try:
                return (await asyncio.shield(self._ensure_load_task(row))).with_name(name)
            except NotFound:
                # Deleted during the load. An alias has then moved, so resolve it again.
                if model_id == name:
                    raise
        return loaded

    def update_size(self, loaded: LoadedModel) -> None:
        """Count the tables that the model's explainer has built since `loaded` was cached."""
        if loaded.id in self._models_by_id:
            self._models_by_id[loaded.id] = loaded._replace(alias=None)

    def _ensure_load_task(self, row: RowMapping) -> asyncio.Task[LoadedModel]:
        if row["id"] not in self._load_tasks:
            self._load_tasks[row["id"]] = asyncio.create_task(self._load_model(row))
        return self._load_tasks[row["id"]]

    async def _load_model(self, row: RowMapping) -> LoadedModel:
        try:
            # Otherwise the first prediction would block the event loop while it compiles.
            await self._solver_ready.wait()
            with MODEL_LOAD_SECONDS.time():
                model = await asyncio.to_thread(models.load_model, self._engine, row)
            loaded = LoadedModel.from_model(row["id"], model)
            self._models_by_id[loaded.id] = loaded
            return loaded
        finally:
            del self._load_tasks[row["id"]]
