"""`--watch`: polls the repositories as soon as a file in them changes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any

from watchfiles import awatch

from stubd.base.log import log
from stubd.base.tasks import spawn

_QUIET_MS = 50  # an editor's save is several changes
_LONGEST_BURST_MS = 500
# Network filesystems report no changes, and a poll passes over a model that is still loading.
_LONGEST_WAIT_MS = 1000


async def watch(folders: Sequence[Path], poll: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Calls `poll` after each change. Polls overlap, so that a slow load holds up no other."""
    polls: set[asyncio.Task[None]] = set()
    log.info(f"watching {', '.join(map(str, folders))} for changes")
    try:
        async for _ in awatch(
            *folders,
            step=_QUIET_MS,
            debounce=_LONGEST_BURST_MS,
            rust_timeout=_LONGEST_WAIT_MS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            polls = {each for each in polls if not each.done()} | {spawn(poll())}
    except (OSError, RuntimeError) as error:  # as when the user's inotify limits are reached
        log.error(f"cannot watch for changes: {error}. Set WATCHFILES_FORCE_POLLING=true.")
    finally:
        for each in polls:
            each.cancel()
