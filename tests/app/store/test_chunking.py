import io
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

from hypothesis import given, settings
from hypothesis import strategies as st

from kernmill_app.store.blobs.chunking import ChunkedFile

OPERATIONS = st.tuples(st.sampled_from(["seek", "read", "readinto"]), st.integers(0, 40))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.binary(min_size=1, max_size=9), max_size=8), st.lists(OPERATIONS, max_size=12))
def test_chunked_file_behaves_like_bytes_io(chunks, operations):
    def apply_operation(file, operation, size):
        if operation == "readinto":
            buffer = bytearray(size)
            return file.readinto(buffer), buffer, file.tell()
        return getattr(file, operation)(size), file.tell()

    with ThreadPoolExecutor(2) as executor:
        chunked_file = ChunkedFile(chunks.__getitem__, [0, *accumulate(map(len, chunks))], executor)
        reference = io.BytesIO(b"".join(chunks))
        for operation in [*operations, ("read", -1)]:
            expected = apply_operation(reference, *operation)
            assert apply_operation(chunked_file, *operation) == expected
