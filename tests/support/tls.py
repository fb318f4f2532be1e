"""A certificate for 127.0.0.1, and clients that trust it."""

import ssl

import trustme

from tests.support.wire import connect


class Tls:
    def __init__(self, folder):
        authority, pem = trustme.CA(), folder / "server.pem"
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        self.flags = [
            "--http-use-ssl=true",
            f"--http-server-cert={pem}",
            f"--http-server-key={pem}",
        ]
        self._context = ssl.create_default_context()
        authority.configure_trust(self._context)

    def connect(self, server):
        return self._context.wrap_socket(connect(server, "http"), server_hostname="127.0.0.1")
