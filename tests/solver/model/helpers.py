"""Saves, edits and reloads model files in memory."""

import io
import json

import numpy as np


def serialize_model(model):
    file = io.BytesIO()
    model.save(file)
    return file.getvalue()


def edit_model_file(content, edit):
    """Return a model file that `edit(header, arrays)` has modified in place."""
    arrays = dict(np.load(io.BytesIO(content)))
    header = json.loads(arrays.pop("header").tobytes())
    edit(header, arrays)
    file = io.BytesIO()
    np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
    return file
