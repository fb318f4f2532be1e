"""Prepares a process to be forked, so that its children write to few of its pages.

A child copies a whole page for each object that it puts there, and for each reference count that
it changes. The gains below are for a stub of a small model, which has about 3.5 MB of its own.
"""

from __future__ import annotations

import gc
import sys

_BLOCK_SIZES = range(48, 257, 16)  # the commonest of Python's allocator for small objects
_HOLES_BYTES = 24 << 10  # about how much of one size the imports leave free

_fillers: list[object] = []


def keep_pages_shared() -> None:
    gc.freeze()  # a collection would write to every page that holds an object
    gc.collect()  # with nothing left to examine, this only empties the free lists
    # Together 300 KB: an entry that leaves the cache of attributes changes the count of its name,
    # and new objects would be scattered over the free blocks between the old ones.
    getattr(sys, "_clear_internal_caches" if sys.version_info >= (3, 13) else "_clear_type_cache")()
    for size in _BLOCK_SIZES:
        length = size - sys.getsizeof(b"")
        _fillers.append([bytes(length) for _ in range(_HOLES_BYTES // size)])
