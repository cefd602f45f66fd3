"""Join datasets, the plan and the transforms into a stream of batches. Nothing here imports Lightning."""
