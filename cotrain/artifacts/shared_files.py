"""Files that many datasets of a recipe name, each parsed once in a set-up."""

from cotrain.artifacts.episode_lists import EpisodeFile
from cotrain.artifacts.statistics import StatisticsFile


class SharedFiles:
    def __init__(self, retry_seconds: float) -> None:
        self.retry_seconds = retry_seconds
        self._episodes: dict[str, EpisodeFile] = {}
        self._statistics: dict[str, StatisticsFile] = {}

    def episodes(self, path: str) -> EpisodeFile:
        if path not in self._episodes:
            self._episodes[path] = EpisodeFile(path, self.retry_seconds)
        return self._episodes[path]

    def statistics(self, path: str) -> StatisticsFile:
        if path not in self._statistics:
            self._statistics[path] = StatisticsFile(path, self.retry_seconds)
        return self._statistics[path]
