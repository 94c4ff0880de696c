"""The public Python API. `trt_minimize/__init__.py` lists its names."""
