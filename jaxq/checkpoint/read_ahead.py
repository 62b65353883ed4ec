"""Reads the next tensors on other threads, while a caller goes through a checkpoint in order."""

import concurrent.futures
import itertools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxq.checkpoint.entries import Entry
from jaxq.checkpoint.shards import pool

_MOST_BYTES, _MOST_TENSORS = 2**26, 8
_FEWEST_BYTES = 2**18  # Handing over less takes longer than reading it.


class ReadAhead:
    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        self._stored = [entry.stored for entry in entries.values()]
        self._positions = {name: index for index, name in enumerate(entries)}
        self._state: tuple[int, int, dict[int, concurrent.futures.Future[np.ndarray]]] = 0, 0, {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadAhead, (self._entries,)

    def read(self, name: str) -> Any:
        """`Entry.read`. From the second tensor in a row, it starts on those that follow."""
        index, (process, expected, started) = self._positions[name], self._state
        if (process, expected) != (os.getpid(), index):  # A fork leaves its threads behind.
            self._state = os.getpid(), index + 1, {}
            return self._entries[name].read()
        own, following = started.pop(index, None), self._stored[index + 1 : index + 1 + _MOST_TENSORS]
        totals = itertools.accumulate(stored.nbytes for stored in following)
        self._state = (
            process,
            index + 1,
            {
                place: started.get(place) or pool(process, "ahead").submit(stored.read)
                for place, stored, total in zip(itertools.count(index + 1), following, totals)
                if total <= _MOST_BYTES and stored.nbytes >= _FEWEST_BYTES
            },
        )
        return self._entries[name].read() if own is None else self._entries[name].assemble(own.result())
