"""A dictionary that forgets its oldest entries, and is as quick to read as any other."""

import threading
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

_lock = threading.RLock()


class Bounded(dict[Key, Value]):
    """Holds at most `limit` entries, if they are added with `keep`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def keep(self, key: Key, value: Value) -> Value:
        with _lock:
            self[key] = value
            while len(self) > self.limit:
                del self[next(iter(self))]
        return value
