"""Chromium, driven over its DevTools pipe."""

import base64
import contextlib
import itertools
import json
import os
import subprocess
import tempfile

from tests.support import tool

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--hide-scrollbars"),
    *("--host-resolver-rules=MAP * ~NOTFOUND", "--remote-debugging-pipe"),
]


class Page:
    """`problems` has every exception and console error, and `requests` every URL asked for."""

    def __init__(self, process):
        self._process = process
        self._ids = itertools.count(1)
        self._received = b""
        self._session = {}
        self._loaded = False
        self.problems, self.requests = [], []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != request["id"]:
            pass
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._received:
            more = self._process.stdout.read(1 << 20)
            assert more, "Chromium has gone"
            self._received += more
        text, _, self._received = self._received.partition(b"\0")
        message = json.loads(text)
        if message.get("method") in ("Runtime.exceptionThrown", "Log.entryAdded"):
            self.problems.append(message["params"])
        elif message.get("method") == "Network.requestWillBeSent":
            self.requests.append(message["params"]["request"]["url"])
        self._loaded |= message.get("method") == "Page.loadEventFired"
        return message

    def open(self, path, width=1200, height=800, scale=1):
        size = {"width": width, "height": height, "deviceScaleFactor": scale}
        self.call("Emulation.setDeviceMetricsOverride", mobile=False, **size)
        self._loaded, self.problems, self.requests = False, [], []
        self.call("Page.navigate", url=path.as_uri())
        while not self._loaded:
            self._receive()
        return self

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        return self.evaluate(
            f"[...document.querySelectorAll({selector!r})].map(e => e.textContent)"
        )

    def box(self, selector):
        """Where the first such element is, once it is scrolled into view."""
        element = f"document.querySelector({selector!r})"
        self.evaluate(f"{element}.scrollIntoView({{block: 'nearest'}})")
        return self.evaluate(f"{element}.getBoundingClientRect().toJSON()")

    def click(self, selector):
        box = self.box(selector)
        place = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def press(self, key):
        self.call("Input.dispatchKeyEvent", type="keyDown", key=key)

    def type(self, text):
        self.call("Input.insertText", text=text)

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])


@contextlib.contextmanager
def browser():
    """A page in a new Chromium, which reads commands from descriptor 3 and answers on 4."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [tool("chromium"), *FLAGS, f"--user-data-dir={profile}"]
        command += ["--no-sandbox"] * (os.geteuid() == 0)
        redirected = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *command]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen(redirected, **pipes) as process:  # it exits when its pipe closes
            yield Page(process)
