"""Holds a client's GPU memory for a test: one expression a line in, its value out."""

import sys

import numpy as np

from stubd_shm import cuda


def create(size):
    return cuda.allocate_shared(0, size)


def write(pointer, data):
    cuda.upload(0, pointer, memoryview(data))


def read(pointer, count):
    values = np.empty(count, np.float32)
    cuda.download(0, values.view(np.uint8).data, pointer)
    return values.tolist()


def free(pointer):
    cuda.free(0, pointer)


for line in sys.stdin:
    print(repr(eval(line)), flush=True)
