"""Holds a client's GPU memory for a test: one expression a line in, its value out."""

import sys

import numpy as np

from stubd.memory import gpu_allocation
from stubd_shm import cuda


def create(size):
    return gpu_allocation.allocate_shared(0, size)


def write(pointer, data):
    cuda.upload(0, pointer, memoryview(data))


def read(pointer, count):
    values = np.empty(count, np.float32)
    cuda.download(0, values.view(np.uint8).data, pointer)
    return values.tolist()


def free(pointer):
    gpu_allocation.free_shared(0, pointer)


for line in sys.stdin:
    print(repr(eval(line)), flush=True)
