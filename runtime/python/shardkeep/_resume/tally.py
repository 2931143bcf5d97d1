"""Which loops over prepared loaders have trained, so that a restart can tell them from evaluations."""

import weakref
from dataclasses import dataclass, field
from typing import Any

Key = tuple[int, int]
"""A loader's number, and a loop's number among those over that loader."""


@dataclass
class Tally:
    """Each loader is counted apart, since a restart may evaluate more or less often with newer weights."""

    loaders: int = 0
    latest: weakref.WeakKeyDictionary[Any, Key] = field(default_factory=weakref.WeakKeyDictionary)
    trained: list[list[int]] = field(default_factory=list)
    """Runs of loops: a loader's number, the first loop's and the last loop's."""

    def count(self, loader: Any) -> Key:
        """Notes that a loop begins."""
        number, loops = self.latest.get(loader, (self.loaders, -1))
        self.loaders = max(self.loaders, number + 1)
        self.latest[loader] = key = number, loops + 1
        return key

    def with_trained(self, key: Key) -> "Tally":
        number, loop = key
        grown = [
            [n, first, loop if (n, last) == (number, loop - 1) else last] for n, first, last in self.trained
        ]
        trained = grown if has(grown, key) else [*grown, [number, loop, loop]]
        return Tally(self.loaders, self.latest.copy(), trained)


def has(runs: list[list[int]], key: Key) -> bool:
    return any(number == key[0] and first <= key[1] <= last for number, first, last in runs)
