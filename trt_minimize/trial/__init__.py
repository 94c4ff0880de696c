"""Trials: frozen descriptions of one experiment each, and the code that runs them in a worker.

A trial starts when its estimated memory fits beside those that run. For TensorRT that is three times its weights on
the host and twice on the GPU, plus its values.

A cut keeps its module paths and the kind of each weight, because compile options and converters depend on them. It
keeps its dynamic dimensions, because converters take other paths for fixed shapes.

A verification of the functional graph is one graph. The results of the fallback nodes become extra inputs, and it is
run until they have passed through. So two nodes that fail together stay in one graph when a culprit stands between
them. The original graph is verified in place, with one engine for each stretch between fallback nodes. A reproduction
replaces that build above 2 GiB of weights, or from 100 nodes on TensorRT or Inductor, with up to 16 segments.

A varied call scales floats by 0.75 and rotates integers. If the outputs hardly change, it shifts floats and halves
integers. Masks and positions stay, unless there is no other input. Where PyTorch runs nodes between engines they may
race, so one call is repeated up to 32 times within a second, unless the model has a state or `--metric` judges it.
"""
