import asyncio
import socket
from contextlib import ExitStack

import uvloop

from stubd.base.settings import Settings
from stubd.protocols.connections import Connections
from stubd.protocols.frontend import Frontend
from stubd.server.core import Core

CLIENTS = 100


def test_a_burst_of_clients_does_not_take_a_turn_of_the_loop_each(tmp_path):
    async def turns_to_accept(listener):
        settings = Settings(model_repository=[tmp_path])
        core = Core(settings)
        frontend = Frontend(settings, core.gateway, core.memory, core.regions)
        connections, turns = Connections(frontend), 0
        stop_accepting = await connections.accept_from(listener, "http")
        try:
            while len(frontend.admission.admitted) < CLIENTS and turns < CLIENTS:
                await asyncio.sleep(0)
                turns += 1
            return turns
        finally:
            stop_accepting()
            await connections.close()
            core.close()

    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=CLIENTS))
        for _ in range(CLIENTS):
            stack.enter_context(socket.create_connection(listener.getsockname()))
        assert uvloop.run(turns_to_accept(listener)) < CLIENTS / 4
