"""Drives a headless Chromium over its debugging pipe, with a real pointer."""

import contextlib
import json
import os
import select
import shutil
import subprocess

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--remote-debugging-pipe",
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),  # it refuses to start as root without
]
PATIENCE = 120


class Tab:
    """`events` has all that the browser has reported since the last `open`."""

    def __init__(self, process):
        self.process, self.pending, self.count, self.session, self.events = process, b"", 0, {}, []
        target = self.send("Target.createTarget", url="about:blank")
        self.session = self.send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.send(f"{domain}.enable")

    def send(self, method, **params):
        self.count += 1
        self.process.stdin.write(
            json.dumps({"id": self.count, "method": method, "params": params, **self.session}).encode() + b"\0"
        )
        while (message := self._receive()).get("id") != self.count:
            pass
        return message["result"]

    def _receive(self):
        while b"\0" not in self.pending:
            assert select.select([self.process.stdout], [], [], PATIENCE)[0], "Chromium does not answer"
            data = self.process.stdout.read(1 << 16)
            assert data, "Chromium has quit"
            self.pending += data
        text, _, self.pending = self.pending.partition(b"\0")
        self.events.append(json.loads(text))
        return self.events[-1]

    def open(self, path, width=1300, scheme="light"):
        self.send("Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False)
        self.send("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events = []
        self.send("Page.navigate", url=path.as_uri())
        while not self.reported("Page.loadEventFired"):
            self._receive()

    def reported(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def evaluate(self, expression):
        answer = self.send("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((e) => e.textContent)")

    def point_at(self, selector, text="", click=False):
        """At the first such element that holds the text."""
        x, y = self.evaluate(
            f"""{{
            const all = [...document.querySelectorAll({json.dumps(selector)})];
            const found = all.find((e) => e.textContent.includes({json.dumps(text)}));
            found.scrollIntoView({{block: "center"}});
            const box = found.getBoundingClientRect();
            [box.x + box.width / 2, box.y + box.height / 2]
            }}"""
        )
        self.send("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)
        for kind in ("mousePressed", "mouseReleased") * click:
            self.send("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)


@contextlib.contextmanager
def browsing(profile):
    # Chromium reads commands from descriptor 3 and answers on 4.
    shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
    command = [*shell, CHROMIUM, *FLAGS, f"--user-data-dir={profile}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()
