"""The one comparison of a lowered result with its reference: the strict rule, and the excuses for a miss."""
