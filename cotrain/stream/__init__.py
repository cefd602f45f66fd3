"""The stream of batches: its position, state, ranks, prefetching and faults. Nothing here knows a trainer."""
