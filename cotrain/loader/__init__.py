"""The stream of batches: the one function that loads a sample, the workers that call it, and the queue they fill."""
