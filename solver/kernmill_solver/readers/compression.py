"""Decompression of gzip, bzip2, xz and single-file zip archives, within a size limit."""

import bz2
import errno
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any

from kernmill_solver.common.limits import FileLimits
from kernmill_solver.tables.errors import InvalidFileError

ZIP_SIGNATURE = b"PK\x03\x04"
_OPENERS_BY_SIGNATURE: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_CORRUPT_MESSAGE = "The compressed file is corrupt or cut short. Send it again."


def read_prefix(path: Path, size: int = 16) -> bytes:
    with open(path, "rb") as stream:
        return stream.read(size)


@contextmanager
def decompress_file(path: Path, limits: FileLimits) -> Iterator[Path]:
    """Yield the path of a temporary decompressed copy, or `path` if it is not compressed."""
    with ExitStack() as stack:
        source = _open_compressed(path, stack)
        if source is None:
            yield path
            return
        target = stack.enter_context(NamedTemporaryFile(prefix="kernmill-"))
        while block := source.read(1 << 20):
            limits.check_bytes(target.tell() + len(block))
            target.write(block)
        target.flush()
        yield Path(target.name)


@contextmanager
def translate_archive_errors() -> Iterator[None]:
    """Convert the errors that corrupt compressed data causes to `InvalidFileError`."""
    try:
        yield
    except (EOFError, NotImplementedError, lzma.LZMAError, zipfile.BadZipFile, zlib.error):
        raise InvalidFileError(_CORRUPT_MESSAGE) from None
    except OSError as error:
        # EINVAL is a seek to a corrupt zip offset. gzip and bz2 raise OSError with no errno.
        if error.errno in (errno.EINVAL, None):
            raise InvalidFileError(_CORRUPT_MESSAGE) from None
        raise


def _open_compressed(path: Path, stack: ExitStack) -> IO[bytes] | None:
    prefix = read_prefix(path)
    for signature, opener in _OPENERS_BY_SIGNATURE.items():
        if re.match(signature, prefix):
            return stack.enter_context(opener(path))
    if not prefix.startswith(ZIP_SIGNATURE):
        return None
    archive = stack.enter_context(zipfile.ZipFile(path))
    if any(member.flag_bits & 1 for member in archive.infolist()):
        raise InvalidFileError("The archive is encrypted. Send it without a password.")
    names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/", name)]
    if len(names) != 1 or names[0].endswith(".npy"):
        return None
    return stack.enter_context(archive.open(names[0]))
