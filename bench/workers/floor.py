"""The least that a Python server can do for a JSON request: read it, and write it back.

There is no model, no second process, no check and no statistic. Any GET gives the count of answers.
"""

import asyncio
import sys

import orjson
import uvloop

ANSWER = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
answered = 0


class Echo(asyncio.Protocol):
    def connection_made(self, transport):
        self.write, self.unread = transport.write, b""

    def data_received(self, data):
        global answered
        data = self.unread + data
        if data.endswith(b"}"):
            (tensor,) = orjson.loads(data.partition(b"\r\n\r\n")[2])["inputs"]
            body = orjson.dumps({"outputs": [tensor | {"name": "OUTPUT"}]})
            answered += 1
        elif data.startswith(b"GET"):
            body = b"%d" % answered
        else:
            self.unread = data
            return
        self.unread = b""
        self.write(ANSWER % (len(body), body))


async def serve(host, port):
    server = await asyncio.get_running_loop().create_server(Echo, host, int(port))
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
