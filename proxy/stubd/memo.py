"""What was worked out for one request, kept for the next."""

from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_MOST_ENTRIES = 1024


class Memo(dict[_Key, _Value]):
    """A dict that starts afresh when it is full, so that a look-up is no more than `get`."""

    __slots__ = ()

    def remember(self, key: _Key, value: _Value) -> _Value:
        if len(self) == _MOST_ENTRIES:
            self.clear()
        self[key] = value
        return value
