"""The heap when a call is interrupted, or descriptors or file size are short."""

import itertools
import linecache
import os
import resource
import sys
from contextlib import closing, contextmanager

import pytest

from stubd_shm import allocator as allocator_module
from stubd_shm.allocator import Allocator
from stubd_shm.heap import ZONE_BYTES, Heap

MIB = 1 << 20


@contextmanager
def interrupted_at(line_count):
    """Raises KeyboardInterrupt when that many lines of the allocator have run."""
    lines = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename != allocator_module.__file__:
            return None
        line = linecache.getline(allocator_module.__file__, frame.f_lineno).strip()
        is_immune = line in ("with self._lock:", "try:")  # Python handles no signal at these
        if event == "line" and not is_immune and next(lines) == line_count:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


@contextmanager
def lowered(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@pytest.mark.parametrize("size", [MIB, 100 * MIB])
def test_an_interruption_at_any_line_leaves_the_allocator_whole(size):
    for line_count in itertools.count():
        with closing(Heap.create()) as heap:
            allocator = Allocator(heap, zone=1)
            blocks = [allocator.allocate(MIB) for _ in range(6)]
            first = blocks[0].address
            del blocks[1:4]
            try:
                with interrupted_at(line_count):
                    allocator.allocate(size)
                break
            except KeyboardInterrupt:
                pass
            blocks += [allocator.allocate(MIB) for _ in range(6)]
            assert len({block.address for block in blocks}) == len(blocks)
            blocks.clear()
            assert allocator.free_bytes == ZONE_BYTES
            assert allocator.allocate(63 * MIB).address == first
    assert line_count > 30


def test_mapping_a_block_needs_no_descriptor():
    with closing(Heap.create()) as heap, lowered(resource.RLIMIT_NOFILE, 3):
        assert bytes(Allocator(heap, zone=1).copy(b"tensor")) == b"tensor"


def test_the_zones_of_a_capped_file_do_not_overlap():
    with lowered(resource.RLIMIT_FSIZE, 8 * MIB), closing(Heap.create()) as heap:
        blocks = []
        for zone in range(300):
            allocator = Allocator(heap, zone)
            with pytest.raises(MemoryError, match="ulimit -f"):
                while True:
                    blocks.append((zone, allocator.copy(zone.to_bytes(2, "big") * 2048)))
        heap.give_back(2 * ZONE_BYTES, 3 * ZONE_BYTES)
        assert os.fstat(heap.descriptor).st_size == 8 * MIB
    assert {zone for zone, _ in blocks} == set(range(257))
    for zone, block in blocks:
        assert bytes(block) == (0 if zone == 2 else zone).to_bytes(2, "big") * 2048
