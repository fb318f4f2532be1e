"""The server's one count of the bytes that requests and answers hold (--max-bytes-in-flight)."""

from stubd.base.errors import ServingError
from stubd_shm.codes import Code

REQUEST_OVERHEAD_BYTES = 1024  # what a request counts for beyond its data, so tiny ones count too


class Budget:
    """Whoever adds to `used` subtracts the same amount when it lets go of the memory.

    `charge` is for memory that can be refused, such as a request. An answer that already exists
    cannot be refused, so its holder adds to `used` directly, and new requests are refused instead.
    """

    __slots__ = ("limit", "used")
    total: int  # what the whole server uses; with front ends, `used` is only this process's part

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0

    def check_room(self, size: int) -> None:
        if (total := self.total) + size > self.limit:
            raise ServingError(
                f"no room for {size} more bytes: requests under way hold {total} of "
                f"{self.limit} (--max-bytes-in-flight)",
                Code.OVERLOADED,
            )

    def charge(self, size: int) -> None:
        self.check_room(size)
        self.used += size


Budget.total = vars(Budget)["used"]  # a property would cost each request a call
