"""What the core and a front end say to each other: each message is its kind and these fields.

The *core* is the server's first process, which has the models. A *front end* has clients' sockets.

data      bytes, or above INLINE_BYTES a place in the heap that the sender lends: (address, length)
tensor    (name, datatype, shape, data). An input in a client's CUDA region has for its data
          (region's name, offset, size), since only the core uses the GPU.
pickle    data that holds a pickled value
key       a request's, unique in the server, so that the core and the stubs use it unchanged

Both sides also send RELEASE, as in stubd_shm/messages.py, for what they were lent.
"""

from typing import NamedTuple

from stubd.base.settings import Settings

KEYS_OF_A_FRONT_END = 1 << 48  # those below the first such span are the core's own
MODEL_SLOTS = 1024  # a MODEL message replaces an earlier one whose revision differs by a multiple
QUESTION_BYTES = 64 << 10  # of a datagram on the socket for questions: more than one `data`


class Launch(NamedTuple):
    """All that a new front end is told. It finds this, pickled, in the file that is its stdin."""

    settings: Settings
    core_pid: int
    gc_thresholds: tuple[int, int, int]
    front_ends: int  # how many there are
    row: int  # in the tallies
    zone: int  # in the heap
    first_key: int
    # Descriptors.
    heap: int
    tallies: int
    channel: tuple[int, ...]
    clients: int  # a socket that brings clients' sockets, each with a `Handover`
    questions: int  # a socket for the questions whose answers a front end cannot go on without


class Handover(NamedTuple):
    """Comes with a client's socket. A front end that has no room sends both back."""

    port: str  # as in `Connections.factory`
    takes_inference: bool
    tried: tuple[int, ...]  # the rows of the front ends that had no room
    is_last_try: bool


# Either way.
ASK = 40  # number or None if no answer is wanted, pickle of a method's name and its arguments
ANSWER = 41  # number, pickle of the value and the error

# Front end to core.
# number, pickle of what many checked requests have in common. See `Route`.
ROUTE = 42
# Requests that the front end has checked, and packed as a stub reads them. The route's number, and
# then columns with an item for each request: keys, records in an EXECUTE message, deadlines, each
# envelope's `for_steps()`, and None or the places of large inputs with a sample (see quarantine.py)
PACKED = 43
# Any other request. key, model, version, revision that the front end knows or 0, id, tensors,
# envelope, deadline, refusal of streams, whether its strings are counted, headers for tracing, and
# the (region's name, offset, size) of each output that is to go to a CUDA region
SUBMIT = 44
CANCEL = 45  # key
BACKLOG = 46  # key, bytes of responses that it had got when asked, bytes that the client is behind

# Core to front end. It also passes on the RESULTS that stubs pack; see stubd_shm/messages.py.
# key, tensors, parameters. It is the last response, is no error, has only small tensors, and comes
# from the revision that the front end knew.
RESULT = 47
# Any other response. key, tensors or None, parameters, final, pickle of the error or None, the
# model's revision or 0, whether the request was accepted, the envelope's `classes`
RESPONSE = 48
MODEL = 49  # pickle of a ModelInfo that a RESPONSE is about to name
ASK_BACKLOG = 50  # key, bytes of responses sent so far


class Route(NamedTuple):
    """What the core needs to schedule a packed request, beside what the message has."""

    name: str
    version: str  # as the client gave it
    revision: int  # of the model that the request was checked against
    outputs: tuple[str, ...] | None
    rows: int
    batch_shape: object
    refusal_of_streams: str
