"""TensorRT, and Torch-TensorRT 2.11 to 2.15. Nothing outside this folder imports either."""
