"""Gives a PyTorch that was built for the CPU the stand-in's GPU 0, with streams and graphs.

A tensor "on the GPU" is an `OnGpu` over host memory, and computes at once. As in CUDA, a capture
computes nothing and may not read a value, and a replay repeats the captured operations at the same
addresses, without running any Python.
"""

import ctypes
import threading
from contextlib import contextmanager

import stand_in_device as device
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_thread = threading.local()
_plain = torch._C.DisableTorchFunctionSubclass
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("device_type", ctypes.c_int32))


def _inside(capsule):
    return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


class OnGpu(torch.Tensor):
    is_cuda = True
    device = torch.device("cuda:0")

    def cpu(self):
        device.streamSynchronize(current_stream().cuda_stream)
        device.note("cuda-calls", "download", self.nbytes)
        with _plain():
            return self.clone()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.cpu().numpy()

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, max_version=None):
        if getattr(_thread, "device", 0) != 0:
            raise BufferError("PyTorch exports only from the current device")
        if self.requires_grad or not self.is_contiguous():
            raise BufferError("not exportable")
        with _plain():
            values = self.reshape(-1).view(torch.uint8).numpy()
            pointer = device.pointer_over(values)
            capsule = torch.utils.dlpack.to_dlpack(self)
        _inside(capsule).data, _inside(capsule).device_type = pointer, 2
        return capsule


def _from_dlpack(source, load=torch.from_dlpack):
    if hasattr(source, "__dlpack__"):
        if source.__dlpack_device__()[0] != 2:
            return load(source)
        source = source.__dlpack__(stream=current_stream().cuda_stream or 1)
    inside = _inside(source)
    if inside.device_type != 2:
        return load(source)
    inside.data, inside.device_type = device.memory_at(inside.data, 1).ctypes.data, 1
    return load(source).as_subclass(OnGpu)


def _is_gpu(place):
    return isinstance(place, str | torch.device) and torch.device(place).type == "cuda"


def _tensor_to(self, *arguments, to=torch.Tensor.to, **keywords):
    if not (arguments and _is_gpu(arguments[0])):
        return to(self, *arguments, **keywords)
    if not self.is_cuda:
        device.note("cuda-calls", "pageable_upload", self.nbytes)
    return self.clone().as_subclass(OnGpu)


def _module_to(self, *arguments, to=torch.nn.Module.to, **keywords):
    return self if arguments and _is_gpu(arguments[0]) else to(self, *arguments, **keywords)


class Stream:
    def __init__(self, number=None):
        self.cuda_stream = device.new_stream() if number is None else number

    def wait_stream(self, other):
        pass


_DEFAULT = Stream(0)


def current_stream(_device=None):
    return getattr(_thread, "stream", _DEFAULT)


@contextmanager
def stream(chosen):
    previous, _thread.stream = current_stream(), chosen
    try:
        yield
    finally:
        _thread.stream = previous


@contextmanager
def _on_device(chosen):
    """PyTorch has a current device of its own, which need not be that of the driver."""
    previous, _thread.device = getattr(_thread, "device", 0), getattr(chosen, "index", chosen)
    try:
        yield
    finally:
        _thread.device = previous


class _Generator:
    """As in PyTorch 2.6, only a capture that succeeds takes its state out of capture mode."""

    is_capturing = False

    def clone_state(self):
        return _Generator()

    def graphsafe_set_state(self, other):
        self.is_capturing = other.is_capturing


_GENERATOR = _Generator()


def _rand_like(tensor, rand_like=torch.rand_like):
    if _GENERATOR.is_capturing and current_stream() is _DEFAULT:
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
    return rand_like(tensor)


def _storage(values):
    return tree_leaves(values)[0].untyped_storage().data_ptr()


class CUDAGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.item.default):
            device.ruin_captures()
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        result = operation(*arguments, **keywords or {})
        if not (operation.is_view and _storage(result) == _storage(arguments)):
            self.operations.append((operation, arguments, keywords or {}, result))
        return result

    def results(self):
        return [each for *_, result in self.operations for each in tree_leaves(result)]

    def replay(self):
        device.note("cuda-calls", "replay", len(self.operations))
        with _plain(), torch.inference_mode():
            for operation, arguments, keywords, result in self.operations:
                made = tree_leaves(operation(*arguments, **keywords))
                for target, source in zip(tree_leaves(result), made, strict=True):
                    target.copy_(source)


@contextmanager
def graph(captured, pool=None, stream=None, capture_error_mode="global"):
    device.deviceSynchronize()
    # As in PyTorch, a failed capture leaves its stream the current one.
    previous, _thread.stream = current_stream(), stream or Stream()
    _GENERATOR.is_capturing = True
    with device.capturing(), captured:
        yield
    _thread.stream, _GENERATOR.is_capturing = previous, False
    with _plain(), torch.inference_mode():
        for each in captured.results():
            each.fill_(1)  # not yet computed


torch.from_dlpack = torch.utils.dlpack.from_dlpack = _from_dlpack
torch.Tensor.to, torch.nn.Module.to = _tensor_to, _module_to
torch.rand_like = _rand_like
torch.Tensor.cuda = lambda self: self.to("cuda")
vars(torch.cuda).update(
    CUDAGraph=CUDAGraph,
    Stream=Stream,
    current_stream=current_stream,
    default_generators=(_GENERATOR,),
    device=_on_device,
    graph=graph,
    graph_pool_handle=object,
    is_available=lambda: True,
    stream=stream,
    synchronize=lambda _=None: device.deviceSynchronize(),
)
