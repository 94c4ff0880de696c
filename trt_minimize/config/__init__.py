"""Settings as users write them: as flags, and as suite files. Imports no torch."""
