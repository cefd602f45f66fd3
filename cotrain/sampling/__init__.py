"""From a position in the stream to a dataset, an episode and a start. Arithmetic only: no pixels, no Lightning."""
