"""Following a model from `torch.onnx.export`, through the files that are made of it, to each call of one."""
