import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from chaos.clients import GrpcClient, Question
from tests.support.models import model


def test_no_grpcio_call_hangs_while_its_connections_are_refused_and_closed(serve, monkeypatch):
    monkeypatch.setattr("chaos.clients.PATIENCE_SECONDS", 15)
    server = serve({"m": model()}, "--max-connections=3")
    port, end = int(server.address("grpc").rpartition(":")[2]), time.monotonic() + 3

    def errors(_):
        found = set()
        with closing(GrpcClient(port)) as client:
            while time.monotonic() < end:
                found.add(client.ask(Question("m", "", bytes(4))).error)
                time.sleep(0.002)  # long enough to count as idle
        return found

    with ThreadPoolExecutor(8) as pool:
        found = set().union(*pool.map(errors, range(8)))
    assert "" in found
    assert "Deadline Exceeded" not in found
