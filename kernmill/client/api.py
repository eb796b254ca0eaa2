"""`Client`, which has one method for each route of the REST API."""

import hashlib
import io
import json
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import IO, Any, Self, cast

from kernmill.client import requests
from kernmill.client.errors import JobFailed, KernmillError
from kernmill.client.payloads import LABEL_COLUMN, open_payload, read_explanation
from kernmill.client.transport import Document, Transport, UploadCallback, build_path
from kernmill.client.uploads import UploadBatch

Destination = str | PathLike[str] | IO[bytes]
JobCallback = Callable[[Document], None]

_ACTIVE_STATUSES = ("queued", "running")
_MAX_OUTAGE_SECONDS = 120
_MAX_PAGE_SIZE = 1000


class Client:
    """A client of the Kernmill REST API.

    Methods return the API's JSON responses as dicts, and raise `KernmillError` on failure. List
    methods return iterators that fetch pages lazily. A `data` parameter accepts a path, an open
    binary file, a data frame, a dense or sparse array, or a list of rows. A `model` parameter
    accepts a model id or an alias.

    Parameters
    ----------
    url : str, optional
        The server's base URL. Defaults to KERNMILL_URL, then to the running local server.
    key : str, optional
        The API key. Defaults to KERNMILL_API_KEY, then to the local server's admin key.
    retries : int, default=4
        The maximum number of retries of a request. 0 disables retries.
    timeout : float, default=600
        The read and write timeout, in seconds.

    Attributes
    ----------
    url : str
        The resolved base URL.
    """

    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        retries: int = 4,
        timeout: float = 600,
    ) -> None:
        self._transport = Transport(url, key, retries, timeout)
        self._request_json = self._transport.request_json
        self.url = self._transport.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection pool."""
        self._transport.close()

    def upload(
        self,
        data: Any,
        y: Any = None,
        *,
        name: str | None = None,
        on_sent: UploadCallback | None = None,
        **options: Any,
    ) -> Document:
        """Upload a dataset.

        Parameters
        ----------
        data : path, binary file, data frame, array or list of rows
            The rows to store.
        y : array-like of shape (n_rows,), optional
            The targets, stored as the column `label`. Not allowed if `data` is a file.
        name : str, optional
            The dataset's name. Defaults to the file name.
        on_sent : callable, optional
            Called as `on_sent(sent_bytes, total_bytes)` during the upload.
        **options
            Reading options, such as `types`, `header` or `delimiter`.

        Returns
        -------
        dict
            The dataset, with its `id`, `columns` and `warnings`.
        """
        with open_payload(data, y) as payload:
            params = requests.build_reading_params(options, name or payload.name)
            request = {"params": params, "file": payload.file, "on_sent": on_sent}
            return self._request_json("POST", build_path("datasets"), retryable=True, **request)

    def datasets(self, sha256: str | None = None) -> Iterator[Document]:
        """Iterate over datasets, optionally only those whose file has the hash `sha256`."""
        return self._iter_items(build_path("datasets"), sha256=sha256)

    def dataset(self, id: str) -> Document:
        return self._request_json("GET", build_path("datasets", id))

    def delete_dataset(self, id: str) -> None:
        self._request_json("DELETE", build_path("datasets", id))

    def submit(self, spec: Mapping[str, Any], idempotency_key: str | None = None) -> Document:
        """Enqueue a training job without waiting for it.

        Parameters
        ----------
        spec : mapping
            The job spec.
        idempotency_key : str, optional
            Submissions with the same key return the same job. Defaults to a random key, so
            that retries cannot create a duplicate.

        Returns
        -------
        dict
            The job.
        """
        headers = {"Idempotency-Key": idempotency_key or uuid.uuid4().hex}
        return self._request_json(
            "POST", build_path("jobs"), body=dict(spec), headers=headers, retryable=True
        )

    def dry_run(self, spec: Mapping[str, Any]) -> Document:
        """Validate `spec` without enqueuing it. Return the resolved spec and memory estimate."""
        request = {"body": dict(spec), "params": {"dry_run": "true"}}
        return self._request_json("POST", build_path("jobs"), retryable=True, **request)

    def wait(
        self, id: str, timeout: float | None = None, on_progress: JobCallback | None = None
    ) -> Document:
        """Wait until a job succeeds, fails or is cancelled.

        After the first response, polling tolerates a server outage of up to two minutes.

        Parameters
        ----------
        id : str
            The job id.
        timeout : float, optional
            The maximum time to wait, in seconds. By default, there is no limit.
        on_progress : callable, optional
            Called with the job after each poll.

        Returns
        -------
        dict
            The job in its final state.

        Raises
        ------
        TimeoutError
            If `timeout` expires. The job is not cancelled.
        """
        last_response_time = start_time = time.monotonic()
        while True:
            poll_seconds = 0.25 if on_progress else 30
            if timeout is not None:
                poll_seconds = max(0, min(poll_seconds, start_time + timeout - time.monotonic()))
            try:
                job = self._request_json(
                    "GET", build_path("jobs", id), params={"wait": round(poll_seconds, 3)}
                )
            except KernmillError as error:
                is_outage = error.code == "unreachable" or error.status in (502, 503, 504)
                has_responded = last_response_time != start_time
                outage_seconds = time.monotonic() - last_response_time
                if not (is_outage and has_responded) or outage_seconds > _MAX_OUTAGE_SECONDS:
                    raise
                time.sleep(1)
            else:
                last_response_time = time.monotonic()
                if on_progress:
                    on_progress(job)
                if job["status"] not in _ACTIVE_STATUSES:
                    return job
            if timeout is not None and time.monotonic() >= start_time + timeout:
                raise TimeoutError(
                    f"Job {id} did not finish within {timeout:g} s, and was not cancelled."
                )

    def train(
        self,
        data: Any,
        y: Any = None,
        *,
        reading: Mapping[str, Any] | None = None,
        on_progress: JobCallback | None = None,
        **spec: Any,
    ) -> Document:
        """Upload `data`, submit a training job and wait for its model.

        Parameters
        ----------
        data : path, binary file, data frame, array or list of rows
            The training rows. A file that an earlier job uploaded is not uploaded again.
        y : array-like of shape (n_rows,), optional
            The targets. If omitted, `target` names a column of `data`.
        reading : mapping, optional
            Reading options, as for `upload`.
        on_progress : callable, optional
            Called with the job after each poll.
        **spec
            Fields of the job spec, such as `target`, `kernels` or `C`.

        Returns
        -------
        dict
            The model, with the job's promotion result as `gate`.

        Raises
        ------
        JobFailed
            If the job fails or is cancelled.
        """
        with self.create_upload_batch() as uploads:
            defaults = {} if y is None else {"target": LABEL_COLUMN}
            dataset = uploads.add_dataset(data, y, **reading or {})
            job = uploads.submit_spec(self.submit, defaults | spec | {"dataset": dataset["id"]})
        job = self.wait(job["id"], on_progress=on_progress)
        if job["status"] != "succeeded":
            raise JobFailed(job)
        return self.model(job["model"]) | {"gate": job["gate"]}

    def create_upload_batch(self, temporary: bool = False) -> UploadBatch:
        """Return an `UploadBatch` for one job. If `temporary`, it deletes its uploads on exit."""
        return UploadBatch(self.upload, self._find_reusable_dataset, self.delete_dataset, temporary)

    def _find_reusable_dataset(
        self, path: Any, name: str | None = None, **options: Any
    ) -> Document | None:
        with open_payload(path) as payload:
            sha256 = hashlib.file_digest(cast(Any, payload.file), "sha256").hexdigest()
        params = requests.build_reading_params(options, name or payload.name)
        return next(
            self._iter_items(build_path("datasets", "reusable"), sha256=sha256, **params), None
        )

    def jobs(self, tags: Mapping[str, str] | None = None, **filters: Any) -> Iterator[Document]:
        """Iterate over jobs, filtered by `tags`, `status` and `dataset`."""
        return self._iter_items(build_path("jobs"), tags, **filters)

    def job(self, id: str) -> Document:
        return self._request_json("GET", build_path("jobs", id))

    def cancel(self, id: str) -> Document:
        return self._request_json("POST", build_path("jobs", id, "cancel"), retryable=True)

    def delete_job(self, id: str) -> None:
        self._request_json("DELETE", build_path("jobs", id))

    def models(self, tags: Mapping[str, str] | None = None, **filters: Any) -> Iterator[Document]:
        """Iterate over models. `filters` are `dataset`, `sha256`, `task`, `seed` and `version`."""
        return self._iter_items(build_path("models"), tags, **filters)

    def model(self, model: str) -> Document:
        return self._request_json("GET", build_path("models", model))

    def kernels(self, model: str) -> Iterator[Document]:
        """Iterate over a model's kernels in decreasing order of weight."""
        return self._iter_items(build_path("models", model, "kernels"))

    def out_of_fold(self, model: str) -> dict[str, list[Any]]:
        """Return the held-out predictions of the model's evaluation, as columns."""
        return self._request_json("GET", build_path("models", model, "out-of-fold"))

    def out_of_fold_csv(self, model: str, to: Destination) -> None:
        self._download_file(
            "GET", build_path("models", model, "out-of-fold"), to, params={"format": "csv"}
        )

    def predict(self, model: str, data: Any, **options: Any) -> Document:
        """Predict for each row of `data`.

        Parameters
        ----------
        model : str
            A model id or an alias.
        data : path, binary file, data frame, array or list of rows
            The input rows.
        **options
            `mark_invalid`; `coverage`, which adds `intervals` for regression; and reading options
            as for `upload`.

        Returns
        -------
        dict
            `predictions`, `scores`, `probabilities`, `warnings`, and the id of the `model`. With
            `mark_invalid`, an invalid row has a message in `errors`, and None in the other lists.
        """
        return self._request_inference(build_path("models", model, "predict"), data, options)

    def predict_csv(self, model: str, data: Any, to: Destination, **options: Any) -> Document:
        """Stream the predictions for `data` to a CSV file.

        Parameters
        ----------
        model : str
            A model id or an alias.
        data : path, binary file, data frame, array or list of rows
            The input rows.
        to : path or binary file
            The destination.
        **options
            `keep`, the input columns to copy to the output; `mark_invalid`, `escape_formulas`,
            `include_model` and `coverage`; and reading options.

        Returns
        -------
        dict
            `warnings`, and the id of the `model`.
        """
        return self._download_inference(
            build_path("models", model, "predict"), data, options, to, "csv"
        )

    def predict_parquet(self, model: str, data: Any, to: Destination, **options: Any) -> Document:
        """Like `predict_csv`, but write Parquet, which has the column `model`."""
        return self._download_inference(
            build_path("models", model, "predict"), data, options, to, "parquet"
        )

    def explanations_offered(self, model: str) -> Document:
        """Return the kinds of explanation that the model supports."""
        return self._request_json("GET", build_path("models", model, "explain"))

    def explain(self, model: str, data: Any, **options: Any) -> Document:
        """Decompose the score of each row of `data` into additive contributions.

        Parameters
        ----------
        model : str
            A model id or an alias.
        data : path, binary file, data frame, array or list of rows
            The input rows.
        **options
            `by`, `top`, `label`, `support_vectors`, and reading options.

        Returns
        -------
        dict
            `explanations`, with one item per row, `by`, `warnings`, and the id of the `model`.
        """
        return self._request_inference(build_path("models", model, "explain"), data, options)

    def explain_csv(self, model: str, data: Any, to: Destination, **options: Any) -> Document:
        """Like `predict_csv`, but write one line per contribution to each row's score."""
        return self._download_inference(
            build_path("models", model, "explain"), data, options, to, "csv"
        )

    def explain_arrays(self, model: str, data: Any, **options: Any) -> Document:
        """Like `explain`, but return arrays. `names` labels the columns of `contributions`."""
        file = io.BytesIO()
        with requests.prepare_inference_request(data, options, "npz") as request:
            self._download_file("POST", build_path("models", model, "explain"), file, **request)
        return read_explanation(file)

    def curves(
        self,
        model: str,
        columns: Sequence[str] | None = None,
        *,
        label: Any = None,
        against: Any = None,
        points: int | None = None,
        limit: int | None = None,
    ) -> Document:
        """Return each column's contribution to an additive model's score, as a curve."""
        params = {"column": columns, "class": label, "against": against, "points": points}
        return self._fetch_all_pages(model, "curves", 200, limit, params)

    def ensemble(self, model: str, *, label: Any = None, against: Any = None) -> Document:
        """Return the weighted decision stumps whose sum is the model's score."""
        return self._fetch_all_pages(
            model, "ensemble", 100_000, None, {"class": label, "against": against}
        )

    def ensemble_csv(
        self, model: str, to: Destination, *, label: Any = None, against: Any = None
    ) -> None:
        params = {"class": label, "against": against, "format": "csv"}
        self._download_file("GET", build_path("models", model, "ensemble"), to, params=params)

    def importances(
        self,
        model: str,
        dataset: str | None = None,
        *,
        metric: str | None = None,
        repeats: int = 3,
        limit: int | None = None,
    ) -> Document:
        """Return feature importances: the stored ones, or permutation importance on `dataset`."""
        if dataset is None:
            return self._fetch_all_pages(model, "importance", 100_000, limit, {})
        body = {"dataset": dataset, "metric": metric, "repeats": repeats}
        document = self._request_json(
            "POST", build_path("models", model, "importance"), body=body, retryable=True
        )
        return document | {"items": document["items"][:limit]}

    def submit_evaluation(self, model: str, dataset: str) -> Document:
        """Enqueue a job that evaluates `model` on the stored `dataset`, and return the job."""
        path = build_path("models", model, "evaluations")
        headers = {"Idempotency-Key": uuid.uuid4().hex}
        return self._request_json(
            "POST", path, body={"dataset": dataset}, headers=headers, retryable=True
        )

    def evaluate(self, model: str, data: Any, y: Any = None, **options: Any) -> Document:
        """Upload `data`, score a model on it, and measure each column's drift since training.

        Parameters
        ----------
        model : str
            A model id or an alias.
        data : path, binary file, data frame, array or list of rows
            The new rows, with or without the target column. The upload is deleted afterwards.
        y : array-like of shape (n_rows,), optional
            The targets, for a model that was trained with `y`.
        **options
            Reading options, as for `upload`.

        Returns
        -------
        dict
            The job's result: `metrics`, `training_metrics`, `change`, `drift` and `warnings`.

        Raises
        ------
        JobFailed
            If the job fails or is cancelled.
        """
        with self.create_upload_batch(temporary=True) as uploads:
            dataset = uploads.add_dataset(data, y, **options)
            job = self.wait(self.submit_evaluation(model, dataset["id"])["id"])
        if job["status"] != "succeeded":
            raise JobFailed(job)
        return job["result"]

    def support_vectors(self, model: str, limit: int | None = 20) -> Document:
        """Return the `limit` most influential support vectors, or all if `limit` is None."""
        return self._fetch_all_pages(model, "support-vectors", 1000, limit, {})

    def export(
        self, model: str, to: Destination, format: str = "kernmill", coverage: float | None = None
    ) -> str:
        """Download a model file.

        Parameters
        ----------
        model : str
            A model id or an alias.
        to : path or binary file
            The destination. An existing file is replaced only after a complete download.
        format : {"kernmill", "onnx"}, default="kernmill"
            The file format.
        coverage : float, optional
            Adds prediction intervals to the ONNX graph of a regression model.

        Returns
        -------
        str
            The model id.
        """
        path = build_path("models", model, "export")
        params = {"format": format, "coverage": coverage}
        return self._download_file("GET", path, to, params=params)["kernmill-model"]

    def import_model(self, file: Destination) -> Document:
        """Upload a model file in the `kernmill` format, and return the model with its new id."""
        with open_payload(file) as payload:
            return self._request_json("POST", build_path("models"), file=payload.file)

    def delete_model(self, model: str) -> None:
        self._request_json("DELETE", build_path("models", model))

    def aliases(self) -> Iterator[Document]:
        return self._iter_items(build_path("aliases"))

    def alias(self, name: str) -> Document:
        return self._request_json("GET", build_path("aliases", name))

    def set_alias(self, name: str, model: str, expected: str | None = None) -> Document:
        """Create or move an alias, bypassing the promotion gate.

        Parameters
        ----------
        name : str
            The alias.
        model : str
            A model id or an alias.
        expected : str, optional
            Fail unless the alias currently points to this model id. `""` requires a new alias.

        Returns
        -------
        dict
            The alias.
        """
        body = {"model": model, "expected": expected}
        return self._request_json("PUT", build_path("aliases", name), body=body)

    def rollback(
        self, name: str, expected: str | None = None, expected_target: str | None = None
    ) -> Document:
        """Move an alias back to its previous model.

        The call is idempotent if both `expected` and `expected_target` are provided.

        Parameters
        ----------
        name : str
            The alias.
        expected : str, optional
            Fail unless the alias currently points to this model id.
        expected_target : str, optional
            Fail unless the rollback would move the alias to this model id.

        Returns
        -------
        dict
            The alias.
        """
        body = {"expected": expected}
        if expected_target is not None:
            body["expected_target"] = expected_target
        return self._request_json("POST", build_path("aliases", name, "rollback"), body=body)

    def history(self, name: str) -> Iterator[Document]:
        """Iterate over the moves of the alias `name`, newest first."""
        return self._iter_items(build_path("aliases", name, "history"))

    def delete_alias(self, name: str) -> None:
        self._request_json("DELETE", build_path("aliases", name))

    def create_key(self, name: str, role: str) -> Document:
        """Create an API key. Only this response contains its secret, `key`."""
        return self._request_json("POST", build_path("keys"), body={"name": name, "role": role})

    def create_sign_in_code(self, name: str, role: str) -> Document:
        """Create a single-use sign-in code, redeemable for a key with this `name` and `role`."""
        return self._request_json(
            "POST", build_path("sign-in", "codes"), body={"name": name, "role": role}
        )

    def keys(self) -> Iterator[Document]:
        return self._iter_items(build_path("keys"))

    def key(self, id: str) -> Document:
        return self._request_json("GET", build_path("keys", id))

    def revoke_key(self, id: str) -> None:
        self._request_json("DELETE", build_path("keys", id))

    def _iter_items(
        self, path: str, tags: Mapping[str, str] | None = None, **filters: Any
    ) -> Iterator[Document]:
        """Yield every item of a paginated list, fetching pages lazily."""
        params = filters | {"tag": [f"{name}={value}" for name, value in (tags or {}).items()]}
        while True:
            page = self._request_json("GET", path, params=params)
            yield from page["items"]
            if page["next"] is None:
                return
            params |= {"cursor": page["next"], "limit": _MAX_PAGE_SIZE}

    def _fetch_all_pages(
        self, model: str, resource: str, page_size: int, limit: int | None, params: Document
    ) -> Document:
        """Merge the pages of a model's `resource` into one document of at most `limit` items."""
        items: list[Document] = []
        while True:
            size = page_size if limit is None else min(page_size, limit - len(items))
            paging = {"limit": size, "cursor": len(items)}
            page = self._request_json(
                "GET", build_path("models", model, resource), params=params | paging
            )
            model = page["model"]  # Pin the model id, because an alias can move between pages.
            items += page["items"]
            if page.pop("next") is None or len(items) == limit:
                return page | {"items": items}

    def _request_inference(self, path: str, data: Any, options: Document) -> Document:
        with requests.prepare_inference_request(data, options, "json") as request:
            return self._request_json("POST", path, **request)

    def _download_inference(
        self, path: str, data: Any, options: Document, to: Destination, response_format: str
    ) -> Document:
        with requests.prepare_inference_request(data, options, response_format) as request:
            headers = self._download_file("POST", path, to, **request)
        warnings = json.loads(headers.get("kernmill-warnings", "[]"))
        return {"model": headers.get("kernmill-model"), "warnings": warnings}

    def _download_file(self, method: str, path: str, to: Destination, **request: Any) -> Any:
        with (
            self._transport.open_stream(method, path, **request) as response,
            _open_destination(to) as file,
        ):
            for chunk in response.iter_bytes():
                file.write(chunk)
            return response.headers


@contextmanager
def _open_destination(to: Destination) -> Iterator[IO[bytes]]:
    """Open `to` for writing. A regular file is replaced atomically, and only on success."""
    if not isinstance(to, str | PathLike):
        yield to
    elif Path(to).exists() and not Path(to).is_file():
        with open(to, "wb") as device:
            yield device
    else:
        path = Path(to).resolve()
        temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
        try:
            with open(temporary_path, "wb") as file:
                yield file
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
