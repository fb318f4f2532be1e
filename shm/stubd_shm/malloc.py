"""Spares a process the page faults of taking the same megabytes from the kernel every request."""

_KEPT_BYTES = 16 << 20


def keep_freed_memory() -> None:
    """Has malloc keep freed memory, which takes a third off the time of a 3 MB BYTES output.

    glibc gives back the top of its heap once that is twice the largest mapped chunk ever freed.
    Freeing one here raises that mark. Unlike `mallopt`, it leaves glibc free to raise it further,
    and yields to a user's MALLOC_TRIM_THRESHOLD_. The chunk's pages are never touched.
    """
    bytes(_KEPT_BYTES)
