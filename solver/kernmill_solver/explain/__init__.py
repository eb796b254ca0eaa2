"""Exact explanations of a model's scores. The entry point is `explainer.Explainer`."""
