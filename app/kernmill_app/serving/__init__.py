"""Prediction: the model cache, batching, and request and response encodings."""
