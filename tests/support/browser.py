"""Headless Chromium, driven through chromedriver with the W3C WebDriver protocol."""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
import requests

from tests.support.waiting import wait_until

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    "--window-size=1200,1600",
]


class Browser:
    def __init__(self, url):
        self._url = url

    def command(self, path, **arguments):
        answer = requests.post(self._url + path, json=arguments, timeout=90)
        assert answer.ok, answer.text
        return answer.json()["value"]

    def open(self, url):
        self.command("/url", url=url)

    def run(self, script, *arguments):
        """Runs the body of a function in the page, and waits for any promise that it returns."""
        return self.command("/execute/sync", script=script, args=arguments)

    def click(self, selector):
        self.command(f"/element/{self._find(selector)}/click")

    def type(self, selector, text):
        """For a file input, the text is a path."""
        element = self._find(selector)
        self.command(f"/element/{element}/clear")
        self.command(f"/element/{element}/value", text=str(text))

    def text(self, selector):
        self._find(selector)
        return self.run("return document.querySelector(arguments[0]).textContent", selector)

    def _find(self, selector):
        """Waits until the element is there and shown."""
        script = "const x = document.querySelector(arguments[0]); return x?.checkVisibility() && x"
        (element,) = wait_until(lambda: self.run(script, selector), selector, 60).values()
        return element


@contextmanager
def chromium(folder):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    flags = [*_FLAGS, f"--user-data-dir={folder / 'profile'}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []  # it does not start as root otherwise
    log = folder / "driver.log"
    with ExitStack() as stack:
        output = stack.enter_context(log.open("w"))
        process = subprocess.Popen([driver, "--port=0"], stdout=output, stderr=output)
        stack.enter_context(process)
        stack.callback(process.terminate)
        port = wait_until(
            lambda: re.search(r"successfully on port (\d+)", log.read_text()), "a port"
        )
        url = f"http://127.0.0.1:{port[1]}/session"
        options = {"goog:chromeOptions": {"binary": program, "args": flags}}
        url += "/" + Browser(url).command("", capabilities={"alwaysMatch": options})["sessionId"]
        stack.callback(requests.delete, url, timeout=60)
        yield Browser(url)
