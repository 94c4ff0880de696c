"""The one comparison of a lowered result with its reference: the strict rule, and the excuses for a miss.

docs/judging.md states the rule. Its limits rest on relative L2 errors that were measured on TensorRT-RTX 1.4 with
random weights. Healthy models erred by up to 3.3e-4 in a node and 5.6e-4 in all in fp32, and by 1.5e-3 and 2.3e-3 in
fp16. Long fp16 sums reached 6.2e-3 in a node. Of 16 real faults, the mildest was 1.0e-2 and the next 1.2e-1.

- `bulk` applies if 90% of the elements are below the RMS, and their own RMS is at least a thousandth of it. Its limit
  is at most 0.5, or four times the limit if that is more. `bias` needs 256 elements.
- Mask values lie above a wide gap, and are at least 8,192, or 512 if they fill a sixteenth of the tensor.
- Parts are those of a `cat` or `stack`, and slices that are four times smaller than the rest. One of fewer than 16
  elements must miss its limit tenfold.
- Cancellation is measured as PyTorch's distance from fp64, up to 16 fp32 ULPs of the inputs' norm. fp64 is never the
  reference, because some ops change their meaning with the dtype.
- An fp16 sum is rounded after every 16 products, and errs by about 2.1e-4 * sqrt(roundings / 2). The limit becomes
  sqrt(limit ** 2 + (1.5 * simulated error) ** 2), for TensorRT, plug-ins and unknown backends. Noise beyond the root of
  the summed squares of its sources is drift.
- Quantization steps widen the limit by the same formula. Values on a boundary are moved to one side and then to the
  other, and the added term is capped at 0.25.
"""
