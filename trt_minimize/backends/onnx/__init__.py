"""The route through `torch.onnx.export`, to TensorRT or to ONNX Runtime."""
