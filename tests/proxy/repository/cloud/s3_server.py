"""Moto's S3 on a free loopback port. Files in the folder argv[1] make it misbehave."""

import os
import sys
import time
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from urllib.parse import parse_qs

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

SWITCHES = Path(sys.argv[1])
s3 = DomainDispatcherApplication(lambda _service: create_backend_app("s3"))


def wait_for_pass(switch):
    """While the switch exists, each listing needs a line "pass" in it."""
    with suppress(FileNotFoundError):
        with open(os.open(switch, os.O_WRONLY | os.O_APPEND), "w") as file:
            print("came", file=file)
        while (text := switch.read_text()).count("came") > text.count("pass"):
            time.sleep(0.01)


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
    if parse_qs(environ["QUERY_STRING"]).get("prefix") == ["models/"]:
        wait_for_pass(SWITCHES / f"listings-{bucket}")
    while is_on("hold"):
        time.sleep(0.01)
    if is_on("deny"):
        start_response("403 Forbidden", [])
        return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
    if "uploads" in environ["QUERY_STRING"]:  # Moto dates every upload in 2010
        now = f"{datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%S}".encode()
        return [b"".join(s3(environ, start_response)).replace(b"2010-11-10T20:48:33", now)]
    return s3(environ, start_response)


server = make_server("127.0.0.1", 0, application, threaded=True)
print(server.port, flush=True)
server.serve_forever()
