import json
import re

from tests.examples import make_unique_name
from tests.servers import expect_status

# Generated clients use these names, so renaming a route function or a model class must keep them.
OPERATIONS = {
    "health": "GET /healthz",
    "scrape_metrics": "GET /metrics",
    "readiness": "GET /readyz",
    "list_aliases": "GET /v1/aliases",
    "delete_alias": "DELETE /v1/aliases/{name}",
    "get_alias": "GET /v1/aliases/{name}",
    "set_alias": "PUT /v1/aliases/{name}",
    "alias_history": "GET /v1/aliases/{name}/history",
    "roll_back_alias": "POST /v1/aliases/{name}/rollback",
    "get_caller": "GET /v1/caller",
    "get_choices": "GET /v1/choices",
    "list_datasets": "GET /v1/datasets",
    "upload_dataset": "POST /v1/datasets",
    "list_reusable": "GET /v1/datasets/reusable",
    "delete_dataset": "DELETE /v1/datasets/{id}",
    "get_dataset": "GET /v1/datasets/{id}",
    "list_jobs": "GET /v1/jobs",
    "submit_job": "POST /v1/jobs",
    "delete_job": "DELETE /v1/jobs/{id}",
    "get_job": "GET /v1/jobs/{id}",
    "cancel_job": "POST /v1/jobs/{id}/cancel",
    "job_events": "GET /v1/jobs/{id}/events",
    "list_keys": "GET /v1/keys",
    "create_key": "POST /v1/keys",
    "revoke_key": "DELETE /v1/keys/{id}",
    "get_key": "GET /v1/keys/{id}",
    "list_models": "GET /v1/models",
    "import_model": "POST /v1/models",
    "delete_model": "DELETE /v1/models/{model}",
    "get_model": "GET /v1/models/{model}",
    "list_curves": "GET /v1/models/{model}/curves",
    "get_diagnostics": "GET /v1/models/{model}/diagnostics",
    "get_ensemble": "GET /v1/models/{model}/ensemble",
    "evaluate_model": "POST /v1/models/{model}/evaluations",
    "explanations_offered": "GET /v1/models/{model}/explain",
    "explain": "POST /v1/models/{model}/explain",
    "export_model": "GET /v1/models/{model}/export",
    "list_importance": "GET /v1/models/{model}/importance",
    "measure_importance": "POST /v1/models/{model}/importance",
    "list_inputs": "GET /v1/models/{model}/inputs",
    "list_kernels": "GET /v1/models/{model}/kernels",
    "out_of_fold": "GET /v1/models/{model}/out-of-fold",
    "predict": "POST /v1/models/{model}/predict",
    "list_support_vectors": "GET /v1/models/{model}/support-vectors",
    "redeem_sign_in_code": "POST /v1/sign-in",
    "create_sign_in_code": "POST /v1/sign-in/codes",
    "v2_server": "GET /v2",
    "v2_live": "GET /v2/health/live",
    "v2_ready": "GET /v2/health/ready",
    "v2_model": "GET /v2/models/{model}",
    "v2_infer": "POST /v2/models/{model}/infer",
    "v2_model_ready": "GET /v2/models/{model}/ready",
    "v2_model_at": "GET /v2/models/{model}/versions/{version}",
    "v2_infer_at": "POST /v2/models/{model}/versions/{version}/infer",
    "v2_ready_at": "GET /v2/models/{model}/versions/{version}/ready",
}
SCHEMA_NAMES = """
    Alias AliasDetail AliasMove AliasTarget Background Choices ClassCurves Column Curve Curves
    Dataset EvaluationRequest
    Density Diagnostics DryRun Ensemble Explanations Gate HeldOut Identity Importance
    ImportanceRequest Importances InferenceRequest Input InputTensor Job JobError JobProgress
    JobSpec KernelSpec KernelWeight Key KeyRequest Lineage Listing_AliasMove_ Listing_Alias_
    Listing_Dataset_ Listing_Input_ Listing_Job_ Listing_KernelWeight_ Listing_Key_
    Listing_StoredModel_ Memory MetricChoice NewKey OffCurve Offers Parameters Predictions
    Problem PromoteSpec RegressionPlots RequestedOutput Rollback RowExplanation Rows Sample
    SearchSpec SignInCode Solution StoredModel Stump SupportVector SupportVectors View
    ViewImportance ViewImportances
    CostThreshold ErrorCosts MetricThreshold PrecisionThreshold RecallThreshold
"""


def test_operation_ids_and_schema_names_are_stable(server):
    document = expect_status(server.http.get("/openapi.json"))
    operations = [
        (operation["operationId"], f"{method.upper()} {path}")
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    ]
    assert sorted(operations) == sorted(OPERATIONS.items())
    assert set(document["components"]["schemas"]) == set(SCHEMA_NAMES.split())


def test_every_reference_resolves(server):
    response = server.client(None).get("/openapi.json")
    referenced_names = set(re.findall(r'"#/components/schemas/([^"]+)"', response.text))
    assert "JobSpec" in referenced_names
    assert referenced_names <= set(response.json()["components"]["schemas"])


def test_every_documented_example_succeeds(server):
    paths = expect_status(server.http.get("/openapi.json"))["paths"]
    file = paths["/v1/datasets"]["post"]["requestBody"]["content"]["text/csv"]["example"]
    dataset = server.upload(file)
    model = server.train({"dataset": dataset, "target": "churn"})
    alias = make_unique_name("example")
    expect_status(
        server.http.put(
            f"/v1/aliases/{alias}",
            json={"model": server.train({"dataset": dataset, "target": "churn", "C": 1})},
        )
    )
    example_count = 0
    for path, methods in paths.items():
        url = path.format(model=model, version=model, name=alias, id=None)
        for method, operation in methods.items():
            content = operation.get("requestBody", {}).get("content", {})
            for example in content.get("application/json", {}).get("examples", {}).values():
                body = json.dumps(example["value"])
                body = body.replace("DATASET_ID", dataset).replace("MODEL_ID", model)
                response = server.http.request(method, url, content=body)
                assert response.is_success, (path, response.text)
                if path == "/v1/jobs":
                    assert server.wait_for_job(response.json()["id"])["status"] == "succeeded"
                example_count += 1
    assert example_count >= 10
