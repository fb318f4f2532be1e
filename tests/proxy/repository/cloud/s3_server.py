"""Moto's S3 on a free loopback port. Files in the folder argv[1] make it misbehave."""

import sys
import time
from pathlib import Path

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

SWITCHES = Path(sys.argv[1])
s3 = DomainDispatcherApplication(lambda _service: create_backend_app("s3"))


def application(environ, start_response):
    """A switch is named for a bucket, and holds the end of the paths that it acts on."""
    path = environ["PATH_INFO"]
    bucket = path.split("/")[1]

    def is_on(name):
        switch = SWITCHES / f"{name}-{bucket}"
        try:
            return environ["REQUEST_METHOD"] == "GET" and path.endswith(switch.read_text())
        except FileNotFoundError:
            return False

    if environ["REQUEST_METHOD"] == "GET":
        with (SWITCHES / f"asked-{bucket}").open("a") as record:
            print(path, file=record)
    while is_on("hold"):
        time.sleep(0.01)
    if is_on("deny"):
        start_response("403 Forbidden", [])
        return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
    return s3(environ, start_response)


server = make_server("127.0.0.1", 0, application, threaded=True)
print(server.port, flush=True)
server.serve_forever()
