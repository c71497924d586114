"""Seeded ONNX graphs with control flow and dynamic dims, checked against ONNX Runtime."""
