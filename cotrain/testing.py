"""Small datasets and a tokenizer, for your own tests and examples. Nothing here needs a network."""

from cotrain.demo.scene import Scene
from cotrain.demo.writing import Episode, build_tokenizer, write_clips, write_dataset
from cotrain.video.encode import Encoding, write_video

__all__ = ["Encoding", "Episode", "Scene", "build_tokenizer", "write_clips", "write_dataset", "write_video"]
