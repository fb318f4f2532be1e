"""The /docs page and --cors-origin, in a real browser."""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.browser import chromium
from tests.support.plain import AREA, PICTURE, image_file

KEY = "sk-for-docs"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


@pytest.fixture(scope="module")
def site_port(tmp_path_factory):
    """A web site, which is one origin as localhost and another as 127.0.0.1."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path_factory.mktemp("site"))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever).start()
        yield site.server_port
        site.shutdown()


@pytest.fixture(scope="module")
def server(browser, serve_for_module, site_port, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys"
    keys.write_text(KEY)
    flags = f"--api-keys-file={keys}", f"--cors-origin=http://localhost:{site_port}"
    return serve_for_module({"area": AREA, "picture": PICTURE}, *flags)


def test_the_docs_page_takes_a_key_and_sends_json_and_an_upload(server, browser, tmp_path):
    def execute(name, field, value):
        block = f"#operations-Models-predict_{name}"
        browser.click(f"{block} .opblock-summary-control")
        browser.type(f"{block} {field}", value)
        browser.click(f"{block} .execute")
        return json.loads(browser.text(f"{block} .live-responses-table .highlight-code code"))

    browser.open(server.url("/docs"))
    browser.type("#key", "wrong\n")
    assert browser.text("#refusal:not(:empty)") == "That key was refused."
    browser.type("#key", f"{KEY}\n")
    (tmp_path / "a.png").write_bytes(image_file((5, 3)))
    seen = execute("picture", "[data-property-name=image] input", tmp_path / "a.png")
    assert seen == {"size": [5, 3], "mode": "RGB", "note": "", "others": 0}
    assert execute("area", "textarea", '{"width": 4}') == 8
    loaded = browser.run("return performance.getEntriesByType('resource').map(each => each.name)")
    assert loaded and all(url.startswith(server.url()) for url in loaded)


def test_only_a_page_of_the_named_site_can_call_the_server(server, browser, site_port):
    call = """
        const headers = {Authorization: arguments[1]};
        const options = {method: "POST", body: '{"width": 4}', headers};
        return fetch(arguments[0], options).then(answer => answer.json(), error => error.name);
    """
    for host, expected in ("localhost", 8), ("127.0.0.1", "TypeError"):
        browser.open(f"http://{host}:{site_port}")
        assert browser.run(call, server.url("/v2/models/area/predict"), f"Bearer {KEY}") == expected
