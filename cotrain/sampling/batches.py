"""Which samples each rank takes."""


def rank_positions(position: int, rank: int, batch_size: int) -> range:
    """A rank's slice of the global batch that starts at `position`."""
    return range(position + rank * batch_size, position + (rank + 1) * batch_size)


def evaluation_batches(count: int, rank: int, world_size: int, batch_size: int) -> list[range]:
    """A rank's batches of `count` items. Ranks get equally many, as even in size as can be; some may be empty."""
    batches = -(-count // (world_size * batch_size)) * world_size
    return [
        range(-(-at * count // batches), -(-(at + 1) * count // batches)) for at in range(rank, batches, world_size)
    ]
