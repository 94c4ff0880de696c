"""The command's hunts inside tests: `assert_matches`, and the plug-in for pytest."""
