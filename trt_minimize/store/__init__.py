"""What a hunt keeps on disk: tensors, and the log of trials.

The cache knows a node by its op, module, input shapes, settings and versions. A damaged cache counts as empty. Hunts
may share its folder, and reading it runs no code.
"""
