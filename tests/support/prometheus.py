"""A real Prometheus that scrapes one server."""

import json
from contextlib import contextmanager

import requests

from bench.servers import free_ports
from tests.support.tools import running


@contextmanager
def prometheus(server, folder, **labels):
    """Gives a function from PromQL to its result, as (labels, value) pairs."""
    target = {"targets": [server.address("metrics")], "labels": labels}
    job = {"job_name": "stubd", "scrape_interval": "200ms", "static_configs": [target]}
    (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_ports(1)[0]}"

    def query(text):
        reply = requests.get(f"http://{address}/api/v1/query", {"query": text}, timeout=60)
        assert reply.ok, reply.text
        return [
            (each["metric"], float(each["value"][1])) for each in reply.json()["data"]["result"]
        ]

    flag = f"--web.listen-address={address}"
    with running("prometheus", flag, folder=folder, ready_url=f"http://{address}/-/ready"):
        yield query
