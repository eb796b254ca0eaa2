"""Uploading the datasets of one job, with reuse of files that the server already stores."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self

from kernmill.client.errors import KernmillError
from kernmill.client.payloads import is_regular_file
from kernmill.client.transport import Document, UploadCallback


class UploadBatch:
    """A context manager that uploads the datasets of one job.

    On exit it deletes the datasets that it created if the server rejected the job with a 4xx
    status, or if `temporary` is true. It never deletes a reused dataset.
    """

    def __init__(
        self,
        upload_dataset: Callable[..., Document],
        find_reusable_dataset: Callable[..., Document | None],
        delete_dataset: Callable[[str], None],
        temporary: bool,
    ) -> None:
        self._upload_dataset = upload_dataset
        self._find_reusable_dataset = find_reusable_dataset
        self._delete_dataset = delete_dataset
        self._temporary = temporary
        self._created_ids: list[str] = []
        # Maps the id of each reused dataset to a function that uploads its file.
        self._deferred_uploads: dict[str, Callable[[], Document]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        is_rejected = isinstance(error, KernmillError) and (error.status or 500) < 500
        if is_rejected or self._temporary:
            for dataset_id in self._created_ids:
                with suppress(KernmillError):
                    self._delete_dataset(dataset_id)

    def add_dataset(
        self, data: Any, y: Any = None, on_sent: UploadCallback | None = None, **options: Any
    ) -> Document:
        """Return a reusable dataset with the same bytes, name and `options`, or upload `data`."""
        if y is not None or not is_regular_file(data):
            return self._create_dataset(data, y, on_sent=on_sent, **options)
        upload_file = partial(self._create_dataset, data, **options | {"reusable": True})
        existing = self._find_reusable_dataset(data, **options)
        if existing is None or existing["id"] in self._deferred_uploads:
            return upload_file(on_sent=on_sent)
        self._deferred_uploads[existing["id"]] = upload_file
        return existing

    def submit_spec(self, submit: Callable[[Document], Document], spec: Document) -> Document:
        """Call `submit(spec)`. If a reused dataset has been deleted, upload its file and retry."""
        while True:
            try:
                return submit(spec)
            except KernmillError as error:
                deleted_ids = [id for id in self._deferred_uploads if id in error.detail]
                if error.code != "dataset_not_found" or not deleted_ids:
                    raise
            upload_file = self._deferred_uploads.pop(deleted_ids[0])
            spec = _replace_dataset_id(spec, deleted_ids[0], upload_file()["id"])

    def _create_dataset(self, *args: Any, **options: Any) -> Document:
        dataset = self._upload_dataset(*args, **options)
        self._created_ids.append(dataset["id"])
        return dataset


def _replace_dataset_id(node: Any, old_id: str, new_id: str) -> Any:
    if isinstance(node, dict):
        return {name: _replace_dataset_id(value, old_id, new_id) for name, value in node.items()}
    return new_id if isinstance(node, str) and node == old_id else node
