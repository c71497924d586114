"""Other frameworks' models, turned into ONNX or linalg by their own converters."""
