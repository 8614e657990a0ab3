"""Chromium, driven over its DevTools pipe."""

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
SHIFT = 8
KEYS = {  # what the browser needs to act on a key itself
    "Tab": {"windowsVirtualKeyCode": 9},
    "Enter": {"windowsVirtualKeyCode": 13, "text": "\r"},
    " ": {"windowsVirtualKeyCode": 32, "text": " "},
}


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
        self.problems, self.requests = [], []
        return self._load("Page.navigate", url=path.as_uri())

    def reload(self):
        return self._load("Page.reload")

    def _load(self, method, **params):
        """Returns once the page is no longer busy, or has thrown."""
        self._loaded = False
        self.call(method, **params)
        while not self._loaded:
            self._receive()
        while self.evaluate("document.body.ariaBusy") == "true" and not self.problems:
            self.settle()
        return self.settle()

    def settle(self):
        """Lets a frame be drawn, with the scroll and resize events that it brings."""
        self.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        return self

    def back(self):
        self.evaluate("new Promise(done => { onpopstate = () => done(); history.back(); })")

    def set_dark(self, is_dark):
        scheme = {"name": "prefers-color-scheme", "value": "dark" if is_dark else "light"}
        self.call("Emulation.setEmulatedMedia", features=[scheme])

    def evaluate(self, expression):
        options = {"returnByValue": True, "awaitPromise": True}
        answer = self.call("Runtime.evaluate", expression=expression, **options)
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

    def _mouse(self, kind, box, across, **options):
        place = {"x": box["x"] + box["width"] * across, "y": box["y"] + box["height"] / 2}
        self.call("Input.dispatchMouseEvent", type=f"mouse{kind}", **place, **options)

    def hover(self, selector):
        self._mouse("Moved", self.box(selector), 0.5)

    def click(self, selector, shift=False):
        box = self.box(selector)
        for kind in ("Pressed", "Released"):
            self._mouse(kind, box, 0.5, button="left", clickCount=1, modifiers=SHIFT * shift)

    def drag_across(self, selector):
        box = self.box(selector)
        for kind, across in (("Pressed", 0.003), ("Moved", 0.98), ("Released", 0.98)):
            self._mouse(kind, box, across, button="left", clickCount=1)

    def press(self, *keys, shift=False):
        for key in keys:
            event = {"key": key, "modifiers": SHIFT * shift} | KEYS.get(key, {})
            for kind in ("keyDown", "keyUp"):
                self.call("Input.dispatchKeyEvent", type=kind, **event)

    def type(self, text):
        self.call("Input.insertText", text=text)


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
