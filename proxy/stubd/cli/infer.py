"""Send a request to a running server, and print what comes back.

A VALUE is a number, 1,2,3 or [[1,2],[3,4]]; text for a
BYTES input; @file.npy; or @FILE, which is the file's
bytes for a BYTES input and else an image's pixels.
Missing leading dimensions are added. The command exits
1 if the model answers with an error.

example:
  stubd infer add_sub INPUT0=1,2,3,4 INPUT1=@ones.npy
  stubd infer multiply VECTOR=1,2,3,4 TIMES=5 --timings
"""

from __future__ import annotations

import argparse
import os
from functools import partial

from stubd.cli.common import add_json, add_pid, complain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="the model's name")
    add("inputs", nargs="*", default=[], metavar="NAME=VALUE", help="an input")
    add("--model-version", default="", metavar="N", help="if not the latest")
    add("--output", action="append", default=[], metavar="NAME", help="only this output")
    add(
        "--parameter",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a parameter of the request, such as sequence_id=1",
    )
    add("--timings", action="store_true", help="show where the time went, model by model")
    add_json(parser)
    add_pid(parser)
    add("--url", metavar="HOST:PORT", help="a gRPC address, after grpcs:// for TLS ($STUBD_URL)")
    add("--header", action="append", default=[], metavar="KEY=VALUE", help="a gRPC header")
    add("--root-cert", metavar="PATH", help="use TLS, and trust this authority")
    add("--client-cert", metavar="PATH", help="use TLS, and show this certificate")
    add("--client-key", metavar="PATH", help="that certificate's key, if not in the same file")


def run(arguments: argparse.Namespace) -> int:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # it would log a failed handshake as well
    from stubd.cli.client.printing import print_answer
    from stubd.cli.client.remote import RemoteModel, local_address
    from stubd.cli.client.tls import Tls
    from stubd.cli.client.values import pairs, parameter_value, tensors_for

    tell = partial(complain, "infer")
    given = pairs(arguments.inputs, "an input")
    texts = pairs(arguments.parameter, "--parameter")
    parameters = {key: parameter_value(text) for key, text in texts.items()}
    if arguments.timings:
        parameters["stubd_timings"] = True
    url = arguments.url or (arguments.pid is None and os.environ.get("STUBD_URL"))
    with RemoteModel(
        url or local_address(arguments.model, arguments.pid, tell),
        arguments.model,
        arguments.model_version,
        pairs(arguments.header, "--header"),
        Tls(arguments.root_cert, arguments.client_cert, arguments.client_key),
    ) as model:
        inputs = tensors_for(given, model.inputs(), tell)
        failed = False
        for answer in model.infer(inputs, arguments.output, parameters):
            if answer.error is not None:
                tell(answer.error)
                failed = True
            print_answer(answer, as_json=arguments.json)
    return int(failed)
