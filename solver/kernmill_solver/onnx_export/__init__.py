"""Exports a model as an ONNX file. The entry point is `export.export_to_onnx`."""
