"""The search's questions as trials on the graph of an ONNX file. These modules need the extra `onnx`."""
