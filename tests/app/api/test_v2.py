import asyncio
import json
import struct

import kserve
import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.examples import FLOWER_LABELS, make_rings
from tests.servers import expect_status

ROWS = [[0.1, 1, "clay"], [1.0, 1, "sand"], [2.1, 4, "clay"], [None, 0, "sand"]]
COLUMNS = {
    "height": np.array([0.1, 1.0, 2.1, np.nan]),
    "leaves": np.array([[1], [1], [4], [0]], np.int32),
    "soil": np.array(["clay", "sand", "clay", "sand"], object),
}


@pytest.fixture
def auth_headers(server):
    return {"Authorization": f"Bearer {server.key}"}


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client


def build_triton_inputs(arrays, binary=True):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in arrays.items()
    ]


def decode_strings(array):
    return [value.decode() if isinstance(value, bytes) else value for value in array]


@pytest.mark.parametrize("options", [{}, {"request_compression_algorithm": "gzip"}])
def test_triton_client_defaults_match_v1(server, local_stock, client, auth_headers, options):
    model, X = local_stock.rings_model, make_rings(3000, seed=4)[0].astype(np.float32)
    result = client.infer(model, build_triton_inputs({"input": X}), headers=auth_headers, **options)
    expected = server.predict(model, X.tolist())
    assert result.get_response()["model_version"] == model
    assert "binary_data_size" in result.get_output("scores")["parameters"]
    for name in ("predictions", "scores"):
        assert result.as_numpy(name).tolist() == expected[name]


@pytest.mark.parametrize("binary", [True, False])
def test_outputs_of_several_batches_are_joined(server, local_stock, client, auth_headers, binary):
    model, repeats = local_stock.flowers_model, 25_000
    columns = {name: np.concatenate([values] * repeats) for name, values in COLUMNS.items()}
    outputs = [triton.InferRequestedOutput(name, binary) for name in ("scores", "predictions")]
    result = client.infer(
        model, build_triton_inputs(columns), outputs=outputs, headers=auth_headers
    )
    expected = server.predict(model, ROWS)
    assert decode_strings(result.as_numpy("predictions")) == expected["predictions"] * repeats
    np.testing.assert_allclose(result.as_numpy("scores"), expected["scores"] * repeats, atol=1e-9)


@pytest.mark.parametrize("binary", [True, False])
def test_triton_sends_columns_and_gets_text_labels(
    server, local_stock, client, auth_headers, binary
):
    model = local_stock.flowers_model
    outputs = [triton.InferRequestedOutput(n, binary) for n in ("predictions", "probabilities")]
    result = client.infer(
        model, build_triton_inputs(COLUMNS, binary), outputs=outputs, headers=auth_headers
    )
    assert result.get_output("predictions")["datatype"] == "BYTES"
    assert decode_strings(result.as_numpy("predictions"))[:3] == FLOWER_LABELS
    expected = server.predict(model, ROWS)["probabilities"]
    np.testing.assert_allclose(result.as_numpy("probabilities"), expected, rtol=1e-12)
    assert result.as_numpy("scores") is None


def test_triton_reads_health_metadata_and_errors(local_stock, client, auth_headers):
    model = local_stock.flowers_model
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready(model, model, headers=auth_headers)
    assert not client.is_model_ready(model, "another", headers=auth_headers)
    assert "binary_tensor_data" in client.get_server_metadata(auth_headers)["extensions"]

    def get_tensor_metadata(model, direction):
        tensors = client.get_model_metadata(model, headers=auth_headers)[direction]
        return [(tensor["name"], tensor["datatype"], tensor["shape"]) for tensor in tensors]

    assert get_tensor_metadata(local_stock.rings_model, "inputs") == [("input", "FP64", [-1, 3])]
    assert get_tensor_metadata(model, "inputs")[2] == ("soil", "BYTES", [-1])
    for name, arrays in ((model, COLUMNS), (local_stock.rings_model, {"input": np.ones((1, 3))})):
        outputs = client.infer(
            name, build_triton_inputs(arrays), headers=auth_headers
        ).get_response()["outputs"]
        actual = [(t["name"], t["datatype"], [-1, *t["shape"][1:]]) for t in outputs]
        assert get_tensor_metadata(name, "outputs") == actual
    with pytest.raises(InferenceServerException, match="takes 3"):
        client.infer(model, build_triton_inputs({"input": np.zeros((1, 7))}), headers=auth_headers)


@pytest.mark.parametrize("binary", [True, False])
def test_kserve_matches_v1(server, local_stock, auth_headers, binary):
    model, inputs = local_stock.flowers_model, []
    for name, array in COLUMNS.items():
        inputs.append(
            kserve.InferInput(name, [3, *array.shape[1:]], np_to_triton_dtype(array.dtype))
        )
        inputs[-1].set_data_from_numpy(array[:3], binary)
    request = kserve.InferRequest(model, inputs, parameters={"binary_data_output": binary})

    async def run_inference():
        async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")) as client:
            assert await client.is_server_live(server.url)
            assert await client.is_server_ready(server.url)
            assert await client.is_model_ready(server.url, model, auth_headers)
            return await client.infer(server.url, request, model, dict(auth_headers))

    response = asyncio.run(run_inference())
    assert decode_strings(response.get_output_by_name("predictions").as_numpy()) == FLOWER_LABELS
    scores = response.get_output_by_name("scores").as_numpy()
    np.testing.assert_allclose(scores, server.predict(model, ROWS[:3])["scores"], rtol=1e-12)


def build_size_parameters(size):
    return {"parameters": {"binary_data_size": size}}


@pytest.mark.parametrize(
    ("tensor", "binary_data"),
    [
        ({"data": [1, 2]}, b""),
        ({"data": [1, 2, True]}, b""),
        ({"data": [1, 2, "3"]}, b""),
        ({"data": [[1, 2], 3]}, b""),
        ({"data": [1, 2, 10**400]}, b""),
        ({"data": [1, 2, float("inf")]}, b""),
        ({"data": [1, 2, 3], "datatype": "FP8"}, b""),
        ({"data": [1, 2, 3], "shape": [3]}, b""),
        ({"data": [1, 2, 3], "shape": [10**30, 3]}, b""),
        ({"data": [1, 2, 3]}, b"spare"),
        ({}, b""),
        (build_size_parameters(24), bytes(23)),
        (build_size_parameters(23), bytes(23)),
        (build_size_parameters(5) | {"datatype": "BYTES"}, struct.pack("<I", 99) + b"a"),
        (build_size_parameters(5) | {"datatype": "BYTES"}, struct.pack("<I", 1) + b"\xff"),
    ],
)
def test_invalid_tensor_is_rejected_with_a_v2_error_body(server, local_stock, tensor, binary_data):
    input_tensor = {"name": "input", "shape": [1, 3], "datatype": "FP64", **tensor}
    json_part = json.dumps({"inputs": [input_tensor]}).encode()
    response = server.http.post(
        f"/v2/models/{local_stock.rings_model}/infer",
        content=json_part + binary_data,
        headers={"Inference-Header-Content-Length": str(len(json_part))},
    )
    assert expect_status(response, 422)["error"]
