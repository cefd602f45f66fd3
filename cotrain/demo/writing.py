"""Write small datasets, for the demo, the tests and the benchmarks."""

from cotrain.formats.clips.writing import write_clips
from cotrain.formats.lerobot.writing import Episode, write_dataset
from cotrain.media.encoding import Encoding

__all__ = ["Encoding", "Episode", "write_clips", "write_dataset"]
