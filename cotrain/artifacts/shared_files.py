"""Files that many datasets of a recipe name, each parsed once in a set-up."""

from pathlib import Path

from cotrain.artifacts.episode_lists import EpisodeFile
from cotrain.artifacts.statistics import StatisticsFile


class SharedFiles:
    def __init__(self) -> None:
        self._episodes: dict[str, EpisodeFile] = {}
        self._statistics: dict[str, StatisticsFile] = {}

    def episodes(self, path: str) -> EpisodeFile:
        if path not in self._episodes:
            self._episodes[path] = EpisodeFile(Path(path))
        return self._episodes[path]

    def statistics(self, path: str) -> StatisticsFile:
        if path not in self._statistics:
            self._statistics[path] = StatisticsFile(Path(path))
        return self._statistics[path]
