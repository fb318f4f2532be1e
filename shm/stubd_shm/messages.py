"""What the two sides say: each message is a tuple of its kind and the fields listed here.

tensor    (name, datatype, shape, data), where data is bytes or, above INLINE_BYTES, a place in the
          heap: (address, length) to a stub; (block address, block size, offset, length) from one.
          On a GPU, at any size: (address, length, device, its PCI address, handle of the arena) to
          a stub; from one, the same as in the heap, or as text the reason why it could not be sent
error     (message, code), or None
response  (request key, tensors or None, error, parameters or None, final)
extras    (correlation id, flags, timeout in microseconds, parameters, trace), or None

A request key below zero is a filler's: it may recur in its batch, and its outputs are not sent.

The kinds are plain integers because msgpack packs an enum several times slower. The messages of
each request and call have no class, because making one costs a third of a microsecond.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import msgpack

# The outputs that may stay on a GPU: all, or those named.
DeviceOutputs = Literal[True] | Sequence[str]
# A GPU block's address is DEVICE_BASE + arena number * ARENA_SPAN + offset: beyond the heap's.
DEVICE_BASE = 1 << 62
ARENA_SPAN = 1 << 40
HOST = -1  # where a device's number is expected

INLINE_BYTES = 16 << 10
# What a streamed response counts for beyond its tensors, so that tiny ones fill a buffer too.
RESPONSE_OVERHEAD_BYTES = 128
# A model that keeps up with a stream of another model says so only once in this many bytes.
REPORT_CONSUMED_BYTES = 1 << 20
# The largest module whose bytes the proxy keeps, and the most for modules not yet imported.
MOST_PINNED_BYTES = 64 << 20
# In place of a file's state in a stub's report of what it has read: the model writes that file,
# or has read it again after a change. Either way, a change to it is no reason to replace stubs.
WRITTEN = 0
# The variable that tells a template what to change before it imports NumPy. Its value is JSON.
BEFORE_NUMPY = "STUB_BEFORE_NUMPY"
PRELOAD = "STUB_PRELOAD"  # the modules that a template is to import, with commas between
# The variables with which a user chooses how many threads a numeric library has.
THREAD_VARIABLES = frozenset(
    [f"{library}_NUM_THREADS" for library in ("OMP", "OPENBLAS", "GOTO", "MKL", "BLIS")]
    + [f"ORT_{pool}_OP_NUM_THREADS" for pool in ("INTRA", "INTER")]
    + [f"TF_NUM_{pool}OP_THREADS" for pool in ("INTRA", "INTER")]
)


class Load(NamedTuple):
    """Which model a stub is to import."""

    code: str  # the file that defines TritonPythonModel
    version_folder: str
    model_folder: str
    pinned: Sequence[str]  # the paths of modules whose bytes the proxy keeps
    config_json: str | None  # if this stub is to run `auto_complete_config` on it
    threads: int  # for each of its numeric libraries
    variables: dict[str, str]  # to set first; they differ among the stubs of one template
    is_parent: bool  # after `initialize` it is to fork instances, and serve no request


class Options(NamedTuple):
    """How a stub is to run its model."""

    decoupled: bool
    outputs: Sequence[str] | None  # those that the config declares; None if it declares none
    overlaps: bool  # calls of an `async def execute` may run at the same time
    isolates_errors: bool  # the requests of a batch that raised are to run again, each alone


# Proxy to stub.
LOAD = 0  # Load
INITIALIZE = 1  # initialize's arguments, Options
# [(request key, id, tensors, outputs or None, extras, device outputs)]. A batch has its first
# request's key.
EXECUTE = 2
FINALIZE = 3
SEQUENCE_EXPIRED = 4  # correlation id
CANCEL = 5  # request key
FORGET = 6  # key of a cancelled request that has ended
CREDIT = 7  # request key: its stream may go on
FREE = 8  # address of a block that the stub allocated
ANSWER = 9  # question key, value, error
CALL_RESPONSE = 10  # call key, tensors or None, error, parameters or None, final
SET_VERBOSE = 11  # whether verbose log lines are wanted
CLOSE_ARENA = 12  # number of a GPU arena that the stub has opened, and has no block of
SEATED = 13  # the batches from here on are clients', and not a warm-up
SET_THREADS = 14  # a new value for `threads` of its Load; only once it has initialized
FORK = 15  # to a parent, after FORK_ON
EXPRESS = 16  # as EXECUTE, but the stub may answer with PASSED

# Stub to proxy.
LOADED = 20  # completed config as JSON or None, facts about the interpreter and the class
# whether the model has started workers that import its modules afresh, whether it has a pool of
# threads that SET_THREADS cannot resize
INITIALIZED = 21
LOAD_FAILED = 22  # message, traceback, facts, (file, line) in the model's folder or None
# batch key, responses, rescheduled keys, 4 times in ns (taken, called, returned, packed), keys of
# the requests that are to run again alone
DONE = 23
SKIPPED = 24  # key of a batch that the proxy had recalled
RESPONSE = 25  # the fields of a response
NEED_CREDIT = 26  # request key
RELEASE = 27  # address of a tensor that the proxy lent
LOGGED = 28  # a record is in the stdout pipe: log it before any response that follows
ASK = 29  # question key, method, arguments
TELL = 30  # method, arguments
# call key, model, version, id, tensors, outputs, extras, decoupled, preferred device or None,
# parent request keys
CALL = 31
CANCEL_CALL = 32  # call key
CONSUMED = 33  # call key, bytes of its stream that the model has read
BLOCKED = 34  # call key, key of the batch that waits for it or None, whether all batches wait
READINESS = 35  # what the model's is_ready gave
# In place of a DONE whose requests all succeeded, if the stub has kept no large input and each
# output is small or lies in an input. Batch key, its times, and a packed RESULTS message, which
# the proxy passes on to a front end.
PASSED = 36
RESULTS = 37  # responses, addresses of the large inputs that no output lies in

# Datagrams on the side socket, which works while the rings are not being read.
ASK_READINESS = b"ready?"  # to the stub
FORK_ON = b"fork"  # to a parent or a template, with the socket on which the new stub answers
OPEN_CHANNEL = b"channel"  # from a forked worker, with the socket on which to answer


@lru_cache(1024)
def batch_header(kind: int, requests: int) -> bytes:
    """The start of an EXECUTE or EXPRESS message. Its packed records follow, end to end."""
    packer = msgpack.Packer()
    start = packer.pack_array_header(2) + packer.pack(kind)
    return bytes(start + packer.pack_array_header(requests))
