"""Headless Chromium on the server's page. Set STRETTO_SCREENSHOTS to a folder to keep pictures of it."""

import base64
import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
from serving import PATIENCE, wait_for

# Another name for 127.0.0.1, which the browser trusts as little as it does a machine on the local network.
INSECURE_HOST = "stretto.internal"

FLAGS = [
    *("--headless", "--no-sandbox", "--disable-gpu", "--remote-debugging-pipe", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update"),
    f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser:
    """One tab, driven by the DevTools protocol on descriptors 3 and 4."""

    def __init__(self, profile):
        self.pipe, theirs = socket.socketpair()
        self.pipe.settimeout(PATIENCE)
        with theirs:
            command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&0', "-", *FLAGS, f"--user-data-dir={profile}"]
            self.process = subprocess.Popen(command, stdin=theirs, stderr=subprocess.DEVNULL)
        self.unread, self.notices, self.session = b"", [], {}
        tab = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **tab, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def call(self, method, **params):
        self.pipe.sendall(json.dumps({"id": 1, "method": method, "params": params, **self.session}).encode() + b"\0")
        while True:
            while b"\0" not in self.unread:
                self.unread += self.pipe.recv(1 << 20) or pytest.fail("Chromium has gone")
            line, self.unread = self.unread.split(b"\0", 1)
            message = json.loads(line)
            if "id" in message:
                assert "error" not in message
                return message["result"]
            self.notices.append(message)

    def run(self, script):
        prelude = "var one = (s) => document.querySelector(s), all = (s) => [...document.querySelectorAll(s)];"
        outcome = self.call("Runtime.evaluate", expression=prelude + script, returnByValue=True)
        assert "exceptionDetails" not in outcome, outcome
        return outcome["result"].get("value")

    def until(self, script):
        return wait_for(lambda: self.run(script))

    def open(self, server, phone=False, scheme="light", host="127.0.0.1"):
        """A first visit."""
        url = f"http://{host}:{server.port}"
        width, height = (390, 780) if phone else (1180, 720)
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1.5, mobile=phone)
        self.call("Emulation.setTouchEmulationEnabled", enabled=phone)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.call("Storage.clearDataForOrigin", origin=url, storageTypes="all")
        self._load("Page.navigate", url=url)

    def reload(self):
        self._load("Page.reload")

    def _load(self, method, **params):
        self.run("window.isOld = true")
        self.call(method, **params)
        self.until("!window.isOld && one('#settings:not([hidden]), #unlock:not([hidden])') != null")

    def click(self, selector, index=-1):
        """With the mouse, so the element must be visible and uncovered."""
        # The page follows the end of a reply a frame later, which would scroll the element away again.
        frames = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
        self.call("Runtime.evaluate", expression=frames, awaitPromise=True)
        x, y, is_on_top = self.run(f"""
            var target = all('{selector}').at({index});
            target.scrollIntoView({{block: 'nearest'}});
            var box = target.getBoundingClientRect(), x = box.x + box.width / 2, y = box.y + box.height / 2;
            [x, y, target.contains(document.elementFromPoint(x, y))]""")
        assert is_on_top, selector
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def texts(self, selector):
        return self.run(f"all('{selector}').map((found) => found.textContent)")

    def requests(self):
        """The bodies that the page has posted."""
        sent = (notice["params"] for notice in self.notices if notice["method"] == "Network.requestWillBeSent")
        return [json.loads(params["request"]["postData"]) for params in sent if "postData" in params["request"]]

    def pasted(self):
        self.run("one('#message').select()")
        self.call("Input.dispatchKeyEvent", type="keyDown", commands=["paste"])
        return self.run("one('#message').value")

    def type(self, field, text):
        self.run(f"one('{field}').select()")
        self.call("Input.insertText", text=text)

    def enter(self, field, text):
        self.type(field, text)
        self.call("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r", windowsVirtualKeyCode=13)

    def answer(self):
        self.until("one('#stop').hidden")
        assert self.run("all('.error').map((error) => error.textContent).join('')") == ""
        return self.run("all('.answer').at(-1).textContent")

    def ask(self, text):
        self.enter("#message", text)
        return self.answer()

    def seek(self, step):
        self.run(f"var slider = all('.timeline input').at(-1); slider.value = {step};")
        self.run("slider.dispatchEvent(new Event('input'))")

    def photograph(self, name):
        if folder := os.environ.get("STRETTO_SCREENSHOTS"):
            Path(folder, f"{name}.png").write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))
