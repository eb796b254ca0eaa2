"""The bodies of the Open Inference Protocol (V2), with its binary tensor extension.

A body is JSON, then the raw bytes of each tensor that has a `binary_data_size`, in order. Raw
tensors are row-major and little-endian, and each BYTES element follows its 4-byte length.
"""

import math
import struct
from typing import IO, Any

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt
from pydantic_core import from_json

from kernmill_app.serving.batches import PredictionBatches
from kernmill_app.serving.json_codec import BYTE_ORDER_MARK, build_syntax_error, encode_json
from kernmill_app.serving.spooled_body import SpooledBody, append_json_items
from kernmill_solver.common.errors import InputError
from kernmill_solver.model.model import Prediction

_DTYPE_BY_DATATYPE = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
_DATATYPE_BY_DTYPE = {dtype: name for name, dtype in _DTYPE_BY_DATATYPE.items()}
_LENGTH_PREFIX = struct.Struct("<I")


class Parameters(BaseModel):
    binary_data_size: NonNegativeInt | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False


class InputTensor(BaseModel):
    name: str
    shape: list[NonNegativeInt] = Field(min_length=1, max_length=2)
    datatype: str
    data: Any = None
    parameters: Parameters | None = None


class RequestedOutput(BaseModel):
    name: str
    parameters: Parameters | None = None


class InferenceRequest(BaseModel):
    id: str | None = None
    inputs: list[InputTensor] = Field(min_length=1, fail_fast=True)
    outputs: list[RequestedOutput] | None = Field(None, max_length=8)
    parameters: Parameters | None = None


def _build_tensor_error(message: str) -> InputError:
    return InputError(message, "invalid_tensor")


def get_datatype(array: np.ndarray) -> str:
    """Return the protocol's name for `array.dtype`."""
    return _DATATYPE_BY_DTYPE.get(array.dtype, "BYTES")


def split_body(body: bytes, json_length: int | None) -> tuple[Any, memoryview]:
    """Decode the first `json_length` bytes as JSON, and return that and the remaining bytes."""
    if json_length is None:
        json_length = len(body)
    elif json_length > len(body):
        raise _build_tensor_error("Inference-Header-Content-Length exceeds the length of the body.")
    try:  # tritonclient writes a missing number as NaN, which strict JSON lacks.
        document = from_json(body[:json_length].removeprefix(BYTE_ORDER_MARK), allow_inf_nan=True)
    except ValueError as error:
        raise build_syntax_error(str(error)) from None
    return document, memoryview(body)[json_length:]


def decode_inputs(request: InferenceRequest, binary_data: memoryview) -> dict[str, np.ndarray]:
    """Return each input tensor by name, from its JSON `data` or from `binary_data`."""
    arrays = {}
    for tensor in request.inputs:
        if tensor.name in arrays:
            raise _build_tensor_error(f"There are two inputs named {tensor.name!r:.80}.")
        if tensor.datatype != "BYTES" and tensor.datatype not in _DTYPE_BY_DATATYPE:
            datatypes = ", ".join(["BYTES", *_DTYPE_BY_DATATYPE])
            raise _build_tensor_error(f"Input {tensor.name!r:.80} must be {datatypes}.")
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        if size is None:
            values = _decode_json_data(tensor)
        elif size > len(binary_data):
            raise _build_tensor_error(
                f"The body ends inside the binary data of {tensor.name!r:.80}."
            )
        else:
            values, binary_data = (
                _decode_binary_data(tensor, binary_data[:size]),
                binary_data[size:],
            )
        if not values.size or values.size != math.prod(tensor.shape):
            raise _build_tensor_error(
                f"Input {tensor.name!r:.80} has {values.size} values and the shape {tensor.shape}. "
                "They must agree, and hold at least one row."
            )
        arrays[tensor.name] = values.reshape(tensor.shape)
    if len(binary_data):
        raise _build_tensor_error(
            f"The body has {len(binary_data)} bytes that no `binary_data_size` accounts for."
        )
    return arrays


def _decode_json_data(tensor: InputTensor) -> np.ndarray:
    # No datatype allows a dict, so `data` that is not a list fails the type check.
    values = tensor.data if isinstance(tensor.data, list) else [{}]
    value_types = set(map(type, values))
    if value_types == {list}:
        values = [value for row in values for value in row]
        value_types = set(map(type, values))
    allowed_types: set[type]
    dtype: type
    if tensor.datatype == "BYTES":
        allowed_types, dtype = {str, type(None)}, object
    elif tensor.datatype == "BOOL":
        allowed_types, dtype = {bool}, bool
    elif tensor.datatype.startswith("FP"):
        allowed_types, dtype = {int, float, type(None)}, np.float64
    else:
        allowed_types, dtype = {int}, np.int64
    try:
        if value_types <= allowed_types:  # NumPy alone would convert true and "1" to 1.
            return np.array(values, dtype)
    except OverflowError:
        pass
    raise _build_tensor_error(
        f"`data` of {tensor.name!r:.80} must be a list of {tensor.datatype} values."
    )


def _decode_binary_data(tensor: InputTensor, binary_data: memoryview) -> np.ndarray:
    try:
        if tensor.datatype != "BYTES":
            return np.frombuffer(binary_data, _DTYPE_BY_DATATYPE[tensor.datatype])
        strings, offset = [], 0
        while offset < len(binary_data):
            start = offset + _LENGTH_PREFIX.size
            offset = start + _LENGTH_PREFIX.unpack_from(binary_data, offset)[0]
            strings.append(str(binary_data[start:offset], "utf-8"))
        if offset == len(binary_data):
            return np.array(strings, object)
    except (ValueError, struct.error):
        pass
    expected = "length-prefixed UTF-8 strings" if tensor.datatype == "BYTES" else "values"
    raise _build_tensor_error(
        f"The binary data of {tensor.name!r:.80} is not a sequence of complete {expected}."
    )


class _OutputTensor:
    """One requested output, which is encoded into `buffer` a batch at a time."""

    def __init__(self, name: str, is_binary: bool, buffer: IO[bytes]) -> None:
        self.name, self.is_binary, self.buffer = name, is_binary, buffer
        self._shape = [0]
        self._datatype = ""

    def append(self, outputs: dict[str, np.ndarray]) -> None:
        if self.name not in outputs:
            raise _build_tensor_error(
                f"There is no output {self.name!r:.80}; there are {list(outputs)}."
            )
        array = outputs[self.name]
        self._shape = [self._shape[0] + len(array), *array.shape[1:]]
        self._datatype = get_datatype(array)
        if self.is_binary:
            self.buffer.write(_encode_binary_data(array))
        else:
            append_json_items(self.buffer, array.ravel())

    def build_json_sections(self) -> list[bytes | IO[bytes]]:
        header = {"name": self.name, "shape": self._shape, "datatype": self._datatype}
        if self.is_binary:
            return [encode_json({**header, "parameters": {"binary_data_size": self.buffer.tell()}})]
        return [encode_json(header).removesuffix(b"}") + b',"data":[', self.buffer, b"]}"]


def _get_outputs(prediction: Prediction) -> dict[str, np.ndarray]:
    outputs = {"predictions": prediction.predictions, "scores": prediction.scores}
    if prediction.probabilities is not None:
        outputs["probabilities"] = prediction.probabilities
    return outputs


def _is_binary_output(request: InferenceRequest, output: RequestedOutput) -> bool:
    if output.parameters and output.parameters.binary_data is not None:
        return output.parameters.binary_data
    return bool(request.parameters and request.parameters.binary_data_output)


def encode_response(
    request: InferenceRequest, batches: PredictionBatches, response_fields: dict[str, Any]
) -> tuple[SpooledBody, int]:
    """Return the body, which starts with `response_fields`, and the length of its JSON part."""
    tensors: list[_OutputTensor] = []
    with SpooledBody() as body:
        for _, prediction in batches:
            outputs = _get_outputs(prediction)
            tensors = tensors or [
                _OutputTensor(output.name, _is_binary_output(request, output), body.create_buffer())
                for output in request.outputs or [RequestedOutput(name=name) for name in outputs]
            ]
            for tensor in tensors:
                tensor.append(outputs)
    if batches.warnings:
        response_fields = {
            **response_fields,
            "parameters": {"warnings": "\n".join(batches.warnings)},
        }
    if request.id is not None:
        response_fields = {**response_fields, "id": request.id}
    separator = encode_json(response_fields).removesuffix(b"}") + b',"outputs":['
    for tensor in tensors:
        body.sections += [separator, *tensor.build_json_sections()]
        separator = b","
    body.sections.append(b"]}")
    json_length = body.size
    body.sections += [tensor.buffer for tensor in tensors if tensor.is_binary]
    return body, json_length


def _encode_binary_data(array: np.ndarray) -> bytes:
    if array.dtype in _DATATYPE_BY_DTYPE:
        return array.tobytes()
    strings = (str(value).encode() for value in array.flat)
    return b"".join(_LENGTH_PREFIX.pack(len(text)) + text for text in strings)
