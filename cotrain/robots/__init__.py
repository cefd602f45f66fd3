"""Match an embodiment recipe to what a dataset holds, or infer one from it."""
