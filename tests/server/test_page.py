"""The page, in headless Chromium. Set STRETTO_SCREENSHOTS to a folder to keep pictures of it."""

import base64
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from PIL import Image
from scripted_model import write_scripted_model
from serving import CHAT, PATIENCE, STORY, user, wait_for, with_long_context

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")]

FLAGS = [
    *("--headless", "--no-sandbox", "--disable-gpu", "--remote-debugging-pipe", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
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

    def open(self, server, width=1180, height=720, scheme="light"):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1.5, mobile=False)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.call("Page.navigate", url=server.url)
        self.until(f"location.port == {server.port} && one('#settings:not([hidden]), #unlock:not([hidden])') != null")

    def enter(self, field, text):
        self.run(f"one('{field}').select()")
        self.call("Input.insertText", text=text)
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


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.pipe.close()
    browser.process.wait(PATIENCE)


@pytest.fixture
def page(chromium):
    """No script may fail, break the content security policy or reach for another site."""
    yield chromium
    chromium.call("Page.navigate", url="about:blank")
    notices, chromium.notices = chromium.notices, []
    for notice in notices:
        assert notice["method"] != "Runtime.exceptionThrown", notice
        if notice["method"] == "Log.entryAdded":
            assert notice["params"]["entry"]["source"] != "security", notice
        if notice["method"] == "Network.requestWillBeSent":
            assert notice["params"]["request"]["url"].startswith(("http://127.0.0.1:", "data:"))


@pytest.mark.parametrize("family", ["nemotron", "qwen3", "diffusion-gemma"])
def test_every_method_answers_and_shows_its_drafts(page, shared_server, family):
    server = shared_server(family)
    page.open(server, scheme="dark" if family == "qwen3" else "light")
    page.photograph(f"{family}-empty")
    methods = page.run("all('#methods input').map((radio) => radio.value)")
    assert sorted(methods) == sorted(server.fetch("/v1/models").json["data"][0]["methods"])
    for method in methods:
        page.run(f"one('#clear').click(); one('[value={method}]').click(); one('[name=seed]').value = 3")
        page.run("for (const policy of all('[name=draft_policy]')) policy.selectedIndex = 2")
        assert page.ask("What is 6 plus 9?") == "The answer is 15."
        assert page.run("one('.thought .prose').textContent") == "I add 6 and 9 and get 15."
        story = page.ask(STORY)
        assert "Hana" in story
        figures = page.run("all('.figures').at(-1).textContent")
        assert all(unit in figures for unit in ("tokens/s", "tokens/pass"))
        assert page.run("all('.draft').length") == 0

        steps, guesses = int(page.run("all('.timeline input').at(-1).max")), 0
        for step in range(steps):
            page.seek(step)
            guesses += page.run("all('.draft .guess').length")
        assert (guesses > 0) == (method != "plain")
        page.seek(steps * 2 // 3)
        page.photograph(f"{family}-{method}")
        page.run("all('.timeline button').at(-1).click()")
        page.until(f"slider.value > {steps * 2 // 3}")
        page.run("one('#again').click()")
        assert page.answer() == story


def test_a_selection_is_written_again_in_place(page, serve, models):
    with serve(models / "llada2") as server:
        page.open(server)
        story = page.ask("Tell a story.")
        assert page.run("one('#rewrite').disabled")
        start, end = story.index("At last the ") + len("At last the "), story.index(" went")
        animals = set()
        for seed in range(6):
            page.run(f"""
                one('[name=seed]').value = {seed};
                getSelection().collapse(one('.answer'), 0);
                for (let i = 0; i < {start}; ++i) getSelection().modify('move', 'forward', 'character');
                for (let i = 0; i < 2; ++i) getSelection().modify('extend', 'forward', 'character');""")
            page.until("!one('#rewrite').disabled")
            page.run("one('#rewrite').click()")
            rewritten = page.answer()
            assert rewritten.startswith(story[:start])
            assert rewritten.endswith(story[end:])
            animals.add(rewritten[start:].split()[0])
        assert len(animals) > 1
        assert page.run("all('.reply').length") == 1


def test_text_is_never_markup(page, serve, tmp_path):
    markup = '<img src=x onerror="document.title=1"><b>bold</b> &amp;'
    template = "{% for m in messages %}{{ m.content }}\n\n{% endfor %}<think>\n\n"
    model = write_scripted_model(tmp_path, template, f"<i>{markup}</think>{markup}", ["<end>"], ["<think>", "</think>"])
    with serve(model, "--served-model-name", markup) as server:
        page.open(server)
        assert page.ask(markup) == markup
        for selector in ("#model-name", ".question", ".thought .prose"):
            assert page.run(f"one('{selector}').textContent").endswith(markup)
        assert page.run("[document.title, all('img, i, :not(.figures span) > b').length]") == ["Stretto", 0]


def test_key_and_refusal(page, serve, models):
    with serve(models / "qwen3", "--api-key", "sesame", "--max-context", 256) as server:
        page.open(server, width=390, height=780)
        page.enter("#key", "wrong")
        page.until("one('#problem').textContent.includes('wrong')")
        page.enter("#key", "sesame")
        page.until("!one('#send').disabled")
        page.enter("#message", "owl " * 300)
        page.until("one('.reply .error').textContent.includes('256')")
        page.enter("#message", "What is 6 plus 9?")
        page.until("all('.answer').at(-1).textContent == 'The answer is 15.'")
        page.photograph("narrow")
        assert page.run("document.documentElement.scrollWidth") == 390


def test_stop_frees_the_slot(page, serve, models, tmp_path):
    with serve(with_long_context(models / "qwen3", tmp_path / "model"), "--ignore-eos") as server:
        page.open(server)
        page.enter("#message", STORY)
        page.until("one('.answer').textContent.includes('Hana')")
        page.run("one('#stop').click()")
        assert "Hana" in page.answer()
        server.wait_for_load(running=0)


def test_image(page, shared_server, tmp_path):
    server = shared_server("diffusion-gemma")
    Image.new("RGB", (96, 96), "teal").save(tmp_path / "teal.png")
    page.open(server)
    field = page.call("Runtime.evaluate", expression="document.getElementById('files')")["result"]["objectId"]
    page.call("DOM.setFileInputFiles", objectId=field, files=[str(tmp_path / "teal.png")])
    page.until("one('#attachments img')?.naturalWidth == 96")
    text_tokens = server.post(CHAT, messages=user("Hi"), max_tokens=1)["usage"]["prompt_tokens"]
    before = server.metrics()["prompt_tokens_total"]
    page.run("one('[name=max_tokens]').value = 8")
    page.ask("Hi")
    assert server.metrics()["prompt_tokens_total"] - before > text_tokens + 60
