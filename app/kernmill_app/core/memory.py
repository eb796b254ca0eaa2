"""Returning freed memory to the operating system."""

import pyarrow as pa


def release_unused_memory() -> None:
    """Trim the C allocator's per-thread arenas, which otherwise retain freed memory."""
    pa.system_memory_pool().release_unused()
