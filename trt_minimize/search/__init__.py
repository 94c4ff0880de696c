"""Strategies over node ids, edges and outcomes. Nothing here imports torch.

The search works on units, the smallest sets of nodes that can be cut out. A node stays with its `getitem`s, and with a
neighbour if the value between them is complex, is quantized, has its strides read, or does not fit in `--precision`.

1. Scan. Nodes are packed into one engine, and a pack that fails to build is split; only three times if the model
   matches. PyTorch runs the rest of the model on a wrong value, to see whether the outputs change. A cut that does not
   build is tried again with its neighbours, which are not blamed.
2. Verify. The suspects run in PyTorch, as the fallback, and the rest is lowered.
3. Necessity. Each group of similar suspects is lowered again, and is cleared if the model matches. A timeout or an
   unrelated error shows nothing there.
4. Interactions. If the model still fails, a failing range is narrowed to the last node that the failure needs, and then
   to the others. The pattern is tried in each repeat of its layer, and step 2 follows.

Drift is found before step 4 if PyTorch's simulation of the healthy nodes' errors explains the model's. Gradients then
rank the nodes, and builds confirm the top. Otherwise it shows in step 4, when the last node computes just what PyTorch
would from the same lowered inputs, and the ranges that make the model match are halved.

A failure that is being shrunk must keep its signature: its kind, and the words of its message that do not depend on
the graph. A trial whose result may not repeat is run five times.
"""
