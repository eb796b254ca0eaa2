"""64-bit hashes, by which a model recognizes training ids and levels without storing their text.

Model files hold these hashes, so the function must never change.
"""

from collections.abc import Iterable
from hashlib import blake2b

import numpy as np


def hash_string(text: str) -> bytes:
    """Return the 8-byte BLAKE2b digest of `text`."""
    return blake2b(text.encode(errors="replace"), digest_size=8).digest()


def hash_strings(texts: Iterable[str]) -> np.ndarray:
    """Return the digest of each text as a little-endian uint64."""
    return np.frombuffer(b"".join(map(hash_string, texts)), "<u8")
