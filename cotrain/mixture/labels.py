"""What to call a dimension of the state or the action."""

from cotrain.mixture.dataset import BoundDataset
from cotrain.steps.space import Kind


def dimension_names(dataset: BoundDataset, kind: Kind, part: str) -> list[str]:
    """The dataset's own, for a part as it is read; none unless each dimension has one."""
    pieces = getattr(dataset.robot, kind).get(part, ())
    columns = dataset.schema.columns
    names = [name for column, start, stop in pieces for name in (columns[column].dimension_names or ())[start:stop]]
    return names if len(names) == sum(piece.width for piece in pieces) else []


def dimension_labels(dataset: BoundDataset, kind: Kind) -> list[str]:
    """For each dimension after the steps: its part and index, and the dataset's own name where that still applies."""
    labels = []
    for name, part in dataset.chain.output[kind].items():
        own = dimension_names(dataset, kind, name)
        labels += [f"{name}[{at}]" + (f" {own[at]}" if len(own) == part.width else "") for at in range(part.width)]
    return labels
