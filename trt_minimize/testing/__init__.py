"""The command's hunts inside tests: `assert_matches`, and the plug-in for pytest.

If tests share a build, only those whose calls went wrong fail, and a wrong call during collection fails that module.
After a hunt, `torch.compile` forgets its builds. If pytest's own process crashes, nothing is hunted.
"""
