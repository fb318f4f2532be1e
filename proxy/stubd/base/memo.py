"""A small bounded cache, for what is worked out for one request and fits the next."""

from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_CAPACITY = 1024
_MOST_DECLINED = 8 * _CAPACITY


class Memo(dict[_Key, _Value]):
    """A dict that starts afresh when it is full, so that a look-up is no more than `get`."""

    __slots__ = ("_declined", "_weight")

    def __init__(self) -> None:
        self._weight = self._declined = 0

    def admits(self) -> bool:
        """Whether to `remember` one more value, for a caller that may meet thousands of keys.

        With more keys than it holds, a memo that stored each would drop most of them unused. So a
        full memo declines for a while, and keeps the entries that it has.
        """
        if self._weight < _CAPACITY or self._declined >= _MOST_DECLINED:
            return True
        self._declined += 1
        return False

    def remember(self, key: _Key, value: _Value, weight: int = 1) -> _Value:
        """Stores and returns a value. Give a large entry the `weight` of that many usual ones."""
        if weight <= _CAPACITY:
            self._weight += weight
            if self._weight > _CAPACITY:
                self.clear()
                self._weight, self._declined = weight, 0
            self[key] = value
        return value
