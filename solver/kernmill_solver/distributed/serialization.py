"""Serialization of subtask results as JSON and numeric arrays, without pickle.

Class and field names appear in the bytes. They may change between releases, because a result is
stored under a name that includes the version (`hash_inputs`), so no other release reads it.
"""

import dataclasses
import io
import json
from typing import Any, TypeVar

import numpy as np

from kernmill_solver.spec import KernelSpec

Class = TypeVar("Class", bound=type)

_CONSTRUCTORS: dict[str, Any] = {KernelSpec.__name__: KernelSpec.model_construct}


def register_serializable(cls: Class) -> Class:
    """Allow instances of the dataclass `cls` in subtask results."""
    _CONSTRUCTORS[cls.__name__] = cls
    return cls


def serialize_result(result: Any) -> bytes:
    """Encode JSON values, arrays, kernel specs and registered dataclasses as an npz archive."""
    arrays: dict[str, np.ndarray] = {}

    def encode_value(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray):
            array_name = str(len(arrays))
            arrays[array_name] = value
            return {"$array": array_name}
        class_name = type(value).__name__
        if class_name not in _CONSTRUCTORS:
            raise TypeError(f"{class_name} is not registered with `register_serializable`")
        if isinstance(value, KernelSpec):
            # As keys, column names could be mistaken for "$class" or "$array".
            scales = (
                {"$items": list(value.scales.items())}
                if isinstance(value.scales, dict)
                else value.scales
            )
            return {"$class": class_name, **vars(value), "scales": scales}
        members = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"$class": class_name, **members}

    # orjson would encode infinity as null.
    document = json.dumps(result, default=encode_value).encode()
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, result=np.frombuffer(document, np.uint8), **arrays)
    return buffer.getvalue()


def deserialize_result(data: bytes) -> Any:
    """Decode the output of `serialize_result`."""
    arrays = np.load(io.BytesIO(data), allow_pickle=False)

    def decode_object(members: dict[str, Any]) -> Any:
        if "$class" in members:
            return _CONSTRUCTORS[members.pop("$class")](**members)
        if "$items" in members:
            return dict(members["$items"])
        return arrays[members["$array"]] if "$array" in members else members

    return json.loads(arrays["result"].tobytes(), object_hook=decode_object)
