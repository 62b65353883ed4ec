"""A bounded cache whose hits need no lock."""

import collections
import contextlib
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Cache(Generic[Value]):
    """Forgets the least recently used entry. Unlike `functools.lru_cache`, it leaves a miss to its caller."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: collections.OrderedDict[Hashable, Value] = collections.OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> Value | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key]
        except KeyError:
            return None

    def clear(self) -> None:
        self._entries.clear()

    def put(self, key: Hashable, value: Value) -> Value:
        self._entries[key] = value
        while len(self._entries) > self.capacity:
            with contextlib.suppress(KeyError):
                self._entries.popitem(last=False)
        return value
