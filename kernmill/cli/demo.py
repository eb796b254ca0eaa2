"""`kernmill serve --demo`: train a model on the iris dataset through the REST API."""

import json
import sys
from typing import Any

import httpx

from kernmill.client.discovery import LocalServer

FEATURE_NAMES = ("sepal_length", "sepal_width", "petal_length", "petal_width")
EXAMPLE_ROW = (6.1, 2.8, 4.7, 1.2)


def run_demo(server: LocalServer, key_expression: str) -> None:
    """Print a curl command that predicts. In a shell, `key_expression` expands to the API key."""
    headers = {"Authorization": f"Bearer {server.key}"}
    try:
        with httpx.Client(
            base_url=f"{server.url}/v1", headers=headers, timeout=None, trust_env=False
        ) as http:
            model = _get_or_train_model(http)
            body = {"rows": [dict(zip(FEATURE_NAMES, EXAMPLE_ROW, strict=True))]}
            path = f"/models/{model['id']}/predict"
            label = _parse_response(http.post(path, json=body))["predictions"][0]
    except (httpx.HTTPError, RuntimeError) as error:
        print(f"The example failed: {error}", file=sys.stderr)
        return
    metrics = model["metrics"]
    kernel_types = {kernel["type"] for kernel in model["spec"]["kernels"]}
    print(
        f"\nTrained {model['id']} on {metrics['rows']} irises ({', '.join(sorted(kernel_types))}): "
        f"cross-validated {metrics['metric']} {metrics['value']:.3f}.\n"
        f"This predicts {label}:\n\n"
        f'curl {server.url}/v1{path} -H "Authorization: Bearer {key_expression}" '
        f"-d '{json.dumps(body)}'",
        flush=True,
    )


def _get_or_train_model(http: httpx.Client) -> dict[str, Any]:
    existing_models = _parse_response(http.get("/models", params={"tag": "demo=iris"}))["items"]
    if existing_models:
        return existing_models[0]
    print("Training an example on Fisher's irises.", flush=True)
    dataset = _parse_response(
        http.post("/datasets", params={"name": "iris.csv"}, content=_build_iris_csv())
    )
    spec = {"dataset": dataset["id"], "target": "species", "tags": {"demo": "iris"}}
    job = _parse_response(http.post("/jobs", json=spec))
    while job["status"] in ("queued", "running"):
        job = _parse_response(http.get(f"/jobs/{job['id']}", params={"wait": 60}))
    if job["status"] != "succeeded":
        raise RuntimeError(job["error"]["detail"] if job["error"] else "the job was cancelled")
    return _parse_response(http.get(f"/models/{job['model']}"))


def _build_iris_csv() -> str:
    from sklearn.datasets import load_iris

    iris = load_iris()
    rows = [
        [*row, iris.target_names[class_index]]
        for row, class_index in zip(iris.data, iris.target, strict=True)
    ]
    return "".join(",".join(map(str, row)) + "\n" for row in [[*FEATURE_NAMES, "species"], *rows])


def _parse_response(response: httpx.Response) -> Any:
    if response.is_error:
        raise RuntimeError(response.json()["detail"])
    return response.json()
