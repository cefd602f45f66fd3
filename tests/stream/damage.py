"""Ways to spoil a painted v2.1 dataset."""

import pyarrow as pa
import pyarrow.parquet as pq


def video_of(root, episode, camera="front"):
    return root / f"videos/chunk-000/observation.images.{camera}/episode_{episode:06d}.mp4"


def table_of(root, episode):
    return root / f"data/chunk-000/episode_{episode:06d}.parquet"


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def set_action(root, episode, row, value):
    table = pq.read_table(table_of(root, episode))
    actions, place = table["action"].to_pylist(), table.column_names.index("action")
    actions[row][2] = value
    pq.write_table(table.set_column(place, "action", pa.array(actions, table["action"].type)), table_of(root, episode))
