"""The user's task on the user's data: its reference, its score, and the model that is lowered for it."""
