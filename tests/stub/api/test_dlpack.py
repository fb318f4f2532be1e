import ctypes
import datetime
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

from stubd_shm.datatypes import BF16, BY_NAME, BYTES
from stubd_stub.dlpack import export_capsule, import_tensor

FP32 = BY_NAME["FP32"]
TORCH_NAMES = {
    **{name: name.lower() for name in BY_NAME if "INT" in name},
    "BOOL": "bool",
    "FP16": "float16",
    "FP32": "float32",
    "FP64": "float64",
    "BF16": "bfloat16",
}
every_datatype = pytest.mark.parametrize("name", TORCH_NAMES)
every_shape = pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (2, 3)], ids=str)
needs_versioned_capsules = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy knows only legacy capsules"
)

# Byte offsets in DLTensor, from dlpack.h.
DEVICE_TYPE, LANES, BYTE_OFFSET = 8, 22, 40


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


class Owner:
    pass


def make_capsule(owner=None):
    return export_capsule(np.arange(4, dtype=np.float32), FP32, owner)


def field(capsule, offset, ctype, name=b"dltensor"):
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    return ctype.from_address(address + offset)


@every_datatype
@every_shape
def test_a_round_trip_keeps_datatype_shape_and_values(name, shape):
    datatype = BY_NAME[name]
    original = np.ones(shape, datatype.storage)
    array, found, _ = import_tensor(export_capsule(original, datatype, None))
    assert (found, array.dtype, array.shape) == (datatype, datatype.storage, shape)
    assert array.tolist() == original.tolist()


@every_datatype
@every_shape
def test_torch_reads_an_export_as_its_own_type(torch, name, shape):
    datatype = BY_NAME[name]
    array = np.full(shape, 0x3F80 if datatype is BF16 else 1, datatype.storage)
    tensor = torch.from_dlpack(export_capsule(array, datatype, None))
    assert (tensor.dtype, tensor.shape) == (getattr(torch, TORCH_NAMES[name]), shape)
    assert tensor.tolist() == np.ones(shape).tolist()


@every_datatype
@every_shape
def test_a_torch_tensor_is_imported_with_its_datatype(torch, name, shape):
    array, datatype, _ = import_tensor(torch.ones(shape, dtype=getattr(torch, TORCH_NAMES[name])))
    assert (datatype.name, array.shape) == (name, shape)
    assert array.tolist() == np.full(shape, 0x3F80 if name == "BF16" else 1).tolist()


def test_an_export_shares_memory(torch):
    array = np.zeros(2, np.float32)
    torch.from_dlpack(export_capsule(array, FP32, None))[1] = 7
    assert array.tolist() == [0, 7]


def test_a_read_only_array_is_exported_without_a_copy():
    original = np.frombuffer(bytes(8), np.float32)
    array, *_ = import_tensor(export_capsule(original, FP32, None))
    assert np.shares_memory(array, original)


def test_strings_cannot_be_exported():
    with pytest.raises(ValueError) as caught:
        export_capsule(np.array([b"a"], object), BYTES, None)
    assert str(caught.value) == "DLPack does not have support for string tensors."


def test_an_unconsumed_capsule_holds_one_reference_to_its_owner():
    owner = Owner()
    before = sys.getrefcount(owner)
    capsule = make_capsule(owner)
    assert sys.getrefcount(owner) == before + 1
    del capsule
    assert sys.getrefcount(owner) == before


def test_a_consumer_holds_one_reference_to_the_owner(torch):
    owner = Owner()
    before = sys.getrefcount(owner)
    tensor = torch.from_dlpack(make_capsule(owner))
    assert sys.getrefcount(owner) == before + 1
    del tensor
    assert sys.getrefcount(owner) == before


def test_a_consumer_may_let_go_on_another_thread(torch):
    owner = Owner()
    alive, tensors = weakref.ref(owner), [torch.from_dlpack(make_capsule(owner))]
    del owner
    thread = threading.Thread(target=tensors.clear)
    thread.start()
    thread.join()
    assert alive() is None


def test_an_exception_in_flight_survives_the_deleter():
    with pytest.raises(ZeroDivisionError):
        print(make_capsule(Owner()), import_tensor(make_capsule(Owner())), 1 / 0)


def test_the_interpreter_exits_cleanly_with_capsules_alive():
    script = """
import numpy as np
from stubd_shm.datatypes import BF16
from stubd_stub.dlpack import export_capsule, import_tensor
unused = export_capsule(np.ones(2, np.uint16), BF16, object())
np.kept = import_tensor(export_capsule(np.ones(2, np.uint16), BF16, object()))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("wrap", [np.asarray, np.ndarray.__dlpack__], ids=["object", "capsule"])
def test_writing_to_an_import_changes_its_source(wrap):
    source = np.zeros(2, np.float32)
    array, *_ = import_tensor(wrap(source))
    array[1] = 7
    assert source.tolist() == [0, 7]


def test_a_temporary_source_lives_as_long_as_any_view_of_the_import():
    source = np.arange(4)
    alive = weakref.ref(source)
    view = import_tensor(source)[0][1:]
    del source
    assert alive() is not None
    assert view.tolist() == [1, 2, 3]
    del view
    assert alive() is None


def test_a_producer_from_before_versioned_capsules_is_imported():
    class Old:
        def __dlpack__(self, stream=None):
            return make_capsule()

    assert import_tensor(Old())[0].tolist() == [0, 1, 2, 3]


@needs_versioned_capsules
@pytest.mark.parametrize("writeable", [True, False])
def test_a_versioned_capsule_says_whether_the_import_is_writable(writeable):
    source = np.arange(3)
    source.flags.writeable = writeable
    array, *_ = import_tensor(source.__dlpack__(max_version=(1, 0)))
    assert (array.tolist(), array.flags.writeable) == ([0, 1, 2], writeable)


@needs_versioned_capsules
def test_a_capsule_of_a_later_major_version_is_refused():
    capsule = np.arange(3).__dlpack__(max_version=(1, 0))
    field(capsule, 0, ctypes.c_uint32, b"dltensor_versioned").value = 2
    with pytest.raises(ValueError, match=r"capsule of DLPack 2\.\d+ cannot be read"):
        import_tensor(capsule)


def test_a_byte_offset_moves_the_start():
    capsule = np.arange(4, dtype=np.int32)[:2].__dlpack__()
    field(capsule, BYTE_OFFSET, ctypes.c_uint64).value = 8
    assert import_tensor(capsule)[0].tolist() == [2, 3]


@pytest.mark.parametrize("source", [np.ones((2, 3)).T, np.ones(4)[::2], np.ones(4)[::-1]])
def test_a_tensor_that_is_not_contiguous_is_refused(source):
    with pytest.raises(ValueError) as caught:
        import_tensor(source)
    assert str(caught.value) == (
        "DLPack tensor is not contiguous. Only contiguous DLPack tensors that are stored in "
        "C-Order are supported."
    )


def test_the_stride_of_an_axis_of_one_element_does_not_matter(torch):
    array, *_ = import_tensor(torch.arange(3).as_strided((1, 3), (99, 1)))
    assert array.tolist() == [[0, 1, 2]]


def test_a_refused_capsule_can_still_be_consumed_elsewhere(torch):
    capsule = np.arange(4)[::2].__dlpack__()
    with pytest.raises(ValueError, match="not contiguous"):
        import_tensor(capsule)
    assert torch.from_dlpack(capsule).tolist() == [0, 2]


def test_a_capsule_can_be_used_only_once():
    capsule = make_capsule()
    import_tensor(capsule)
    with pytest.raises(ValueError, match="already been consumed"):
        import_tensor(capsule)


def test_a_complex_tensor_is_refused():
    with pytest.raises(ValueError, match=r"unsupported data type \(type code 5, 64 bits"):
        import_tensor(np.ones(2, np.complex64))


def test_a_vector_type_is_refused():
    capsule = make_capsule()
    field(capsule, LANES, ctypes.c_uint16).value = 4
    with pytest.raises(ValueError, match=r"unsupported data type .* 4 lanes"):
        import_tensor(capsule)


def test_an_object_without_dlpack_is_refused():
    with pytest.raises(ValueError, match=r"must be a DLPack capsule .* of type 'list'"):
        import_tensor([1, 2])


def test_a_capsule_of_something_else_is_refused():
    with pytest.raises(ValueError, match=r"Expected a DLPack capsule.*datetime_CAPI"):
        import_tensor(datetime.datetime_CAPI)


def test_a_producer_that_returns_no_capsule_is_refused():
    class Broken:
        def __dlpack__(self):
            return None

    with pytest.raises(ValueError, match="must return a capsule, but returned 'NoneType'"):
        import_tensor(Broken())


def test_a_producer_that_cannot_export_gives_its_reason(torch):
    with pytest.raises(ValueError, match=r"'Tensor' object cannot be exported .*detach"):
        import_tensor(torch.ones(2, requires_grad=True))


def test_pinned_cuda_memory_is_host_memory():
    capsule = make_capsule()
    field(capsule, DEVICE_TYPE, ctypes.c_int32).value = 3
    assert import_tensor(capsule)[0].tolist() == [0, 1, 2, 3]


def test_a_capsule_on_another_kind_of_device_is_refused_with_advice():
    capsule = make_capsule()
    field(capsule, DEVICE_TYPE, ctypes.c_int32).value = 10
    with pytest.raises(ValueError, match=r"Move it to the host first, with \.cpu\(\)"):
        import_tensor(capsule)


def test_a_tensor_on_another_kind_of_device_is_refused_before_it_is_exported():
    class OnGpu:
        def __dlpack_device__(self):
            return 10, 0

        def __dlpack__(self, **_):
            pytest.fail("the tensor was exported")

    with pytest.raises(ValueError, match="neither in host memory"):
        import_tensor(OnGpu())
