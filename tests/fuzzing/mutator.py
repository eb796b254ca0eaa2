"""Derives mutations from a byte string, so that seeded tests and a fuzzer drive the same code."""

import io
import zipfile

import numpy as np

TOKENS = [
    *(b"", b" ", b"\n", b"\r", b"\t", b"\0", b",", b";", b":", b'"', b"'", b"\\", b"?", b"#", b"%"),
    *(b"{", b"}", b"[", b"]", b"-", b".", b"0", b"1", b"007", b"99999999", b"1e999", b"1e-999"),
    *(b"9" * 25, b"NaN", b"inf", b"null", b"true", b"NA", b"Total", b"31/12/99", b"0000-01-01"),
    *(b"\xff", b"\xc3\xa9", b"\xef\xbb\xbf", b"\xe2\x80\xa8", b"\\ud800", b"\xff\xff\xff\x7f"),
]
VALUES = [
    *(None, True, False, 0, 1, -1, 2, 33, 2**31, 2**63, 0.5, 1e-300, 1e300, "", "a", "1", "\0"),
    *("each", "all", "number", "date", "category", "regression", "one_class", "precomputed"),
    *([], [0], ["a"], ["a", "a"], [[]], [None], {}, {"a": 1}, {"a": []}),
]
NUMBERS = [0, 1, -1, 2, 3, 4, 5, 127, 1000, 2**31 - 1, 2**62, 1e-300, 1e300, np.nan, np.inf]


class Mutator:
    """Each draw consumes bytes. After the last byte, every draw returns the first alternative."""

    def __init__(self, data):
        self._stream = io.BytesIO(data)

    def draw_index(self, count):
        return int.from_bytes(self._stream.read(1 if count <= 256 else 3)) % max(1, count)

    def draw_item(self, items):
        items = list(items)
        return items[self.draw_index(len(items))]

    def draw_repetitions(self):
        return range(1 + self.draw_index(4))

    def mutate_bytes(self, content):
        content = bytearray(content)
        for _ in self.draw_repetitions():
            offset, length = (
                self.draw_index(len(content) + 1),
                self.draw_item([0, 1, 1, 2, 4, 20, len(content)]),
            )
            source = self.draw_index(len(content))
            options = [self.draw_item(TOKENS), content[source : source + 30], self._stream.read(2)]
            replacement = self.draw_item(options)
            content[offset : offset + self.draw_item([length, len(replacement)])] = replacement
        return bytes(content)

    def mutate_member(self, content):
        """Mutate one zip member and recompute its checksum, which would otherwise reject it."""
        source, file = zipfile.ZipFile(io.BytesIO(content)), io.BytesIO()
        mutated_name = self.draw_item(source.namelist())
        with zipfile.ZipFile(file, "w") as archive:
            for name in source.namelist():
                data = source.read(name)
                archive.writestr(name, self.mutate_bytes(data) if name == mutated_name else data)
        return file.getvalue()

    def mutate_json(self, node):
        if not isinstance(node, dict | list) or not node or self.draw_index(8) == 7:
            return self.draw_item(VALUES)
        node, key = (
            node.copy(),
            self.draw_item(node if isinstance(node, dict) else range(len(node))),
        )
        action = self.draw_index(8)
        if action == 7:
            del node[key]
        elif action == 6 and isinstance(node, list):
            node.append(node[key])
        else:
            node[key] = self.mutate_json(node[key])
        return node

    def mutate_array(self, array):
        array, action = np.atleast_1d(array).copy(), self.draw_index(12)
        with np.errstate(all="ignore"):
            if action < 6 and array.size:
                index = self.draw_index(array.size) if action < 4 else slice(None)
                array.flat[index] = np.array(self.draw_item(NUMBERS)).astype(array.dtype)
                return array
            if action < 8:
                return array.astype(
                    self.draw_item(["?", "i1", "u8", ">i8", "f2", "f4", ">f8", "g"])
                )
        reshaped = [array[1:], array[:0], array[::-1], array[None], array.T, array.ravel()]
        return self.draw_item(
            [*reshaped, np.concatenate([array, array]), np.zeros((), array.dtype)]
        )
