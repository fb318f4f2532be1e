"""Any client of a server can list its shared-memory regions and read them, so none is a default."""

import numpy as np

from tests.support import sidecar
from tests.support.sidecar import LARGE


def echo_large_tensors(server):
    for _ in range(5):  # a region is registered while the first goes over the wire
        assert np.array_equal(server.infer("echo", IN=LARGE)["OUT"], LARGE)


def test_stubd_leaves_no_tensor_where_triton_s_other_clients_can_read_it(serve, make_triton):
    triton = make_triton({"echo": sidecar.ECHO}).start()
    echo_large_tensors(serve({}, sidecar.upstream(triton)))
    assert not triton.regions()


def test_a_shim_leaves_no_tensor_where_stubd_s_other_clients_can_read_it(
    serve, make_triton, tmp_path
):
    stubd = serve({"echo": sidecar.ECHO}, "--allow-client-shm=true")
    shims = sidecar.shim(stubd.repository, tmp_path / "shims", stubd.address("http"))
    echo_large_tensors(make_triton(shims).start())
    assert stubd.get("/v2/systemsharedmemory/status").json() == []
