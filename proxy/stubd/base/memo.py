"""What was worked out for one request, kept for the next."""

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
        """An entry that clients can make large weighs as much as that many usual ones."""
        if weight <= _CAPACITY:
            self._weight += weight
            if self._weight > _CAPACITY:
                self.clear()
                self._weight = weight
            self[key] = value
        return value
