"""An ONNX file as a graph that can be cut, widened and rewritten. All but `file` need the extra `onnx`."""
