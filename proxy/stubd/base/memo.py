"""A small bounded cache, for what is worked out for one request and fits the next."""

from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_CAPACITY = 1024


class Memo(dict[_Key, _Value]):
    """A dict that starts afresh when it is full, so that a look-up is no more than `get`."""

    __slots__ = ("_weight",)

    def __init__(self) -> None:
        self._weight = 0

    def remember(self, key: _Key, value: _Value, weight: int = 1) -> _Value:
        """Stores and returns a value. Give a large entry the `weight` of that many usual ones."""
        if weight <= _CAPACITY:
            self._weight += weight
            if self._weight > _CAPACITY:
                self.clear()
                self._weight = weight
            self[key] = value
        return value
