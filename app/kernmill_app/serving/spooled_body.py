"""A response body that is written in full, in memory or on disk, before any of it is sent."""

from collections.abc import Iterator
from tempfile import SpooledTemporaryFile
from typing import IO, Any, Self

from kernmill_app.serving.json_codec import encode_list_items

_MAX_BUFFER_MEMORY_BYTES = 4 << 20
_BLOCK_BYTES = 256 << 10


class SpooledBody:
    """A sequence of `sections`: short byte strings, and buffers that can be filled in any order.

    As a context manager, it closes its buffers if the block raises.
    """

    def __init__(self) -> None:
        self.sections: list[bytes | IO[bytes]] = []
        self._buffers: list[IO[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None:
            self.close()

    def create_buffer(self) -> IO[bytes]:
        """Return an empty buffer, which the caller fills and adds to `sections`."""
        self._buffers.append(SpooledTemporaryFile(_MAX_BUFFER_MEMORY_BYTES))  # noqa: SIM115
        return self._buffers[-1]

    @property
    def size(self) -> int:
        """The number of bytes in `sections`, until they are read."""
        return sum(len(item) if isinstance(item, bytes) else item.tell() for item in self.sections)

    def iter_blocks(self) -> Iterator[bytes]:
        """Yield the content once, then close the buffers."""
        try:
            for section in self.sections:
                if isinstance(section, bytes):
                    yield section
                    continue
                section.seek(0)
                while block := section.read(_BLOCK_BYTES):
                    yield block
        finally:
            self.close()

    def close(self) -> None:
        for buffer in self._buffers:
            buffer.close()


def append_json_items(buffer: IO[bytes], values: Any) -> None:
    """Append `values` to the comma-separated items of a JSON list in `buffer`."""
    for items in encode_list_items(values):
        buffer.write(b"," + items if buffer.tell() else items)
