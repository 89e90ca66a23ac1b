"""The page, in a real browser."""

import json
import re
import select
import shutil
import socket

import pytest
from browser import INSECURE_HOST, Browser
from PIL import Image
from scripted_model import write_scripted_model
from serving import CHAT, PATIENCE, STORY, user, with_long_context

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")]

SUM = "What is 6 plus 9?"
CODE = 'def greet(name):\n    # Say <b>hello</b>.\n    return f"Hello, {name}!" * 2'
MARKDOWN = f"""## Greetings

Use **bold**, *slanted* and `inline <code>`, or [read on](https://example.invalid/a).

1. One, which has parts:
   - first
   - second
2. Two

```python
{CODE}
```

| Word | Count |
|---|--:|
| fugue | 12 |

> A quotation."""


@pytest.fixture(scope="module")
def scripted(serve, tmp_path_factory):
    """Starts a server whose model always gives one reply."""

    def start(reply, *flags):
        template = "{% for m in messages %}{{ m.content }}\n\n{% endfor %}"
        return serve(write_scripted_model(tmp_path_factory.mktemp("scripted"), template, reply, ["<end>"], []), *flags)

    return start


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
            assert notice["params"]["request"]["url"].startswith(
                ("http://127.0.0.1:", f"http://{INSECURE_HOST}:", "data:")
            )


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
        page.reload()
        assert page.run("[one('#rewrite').disabled, one('#race').hidden]") == [True, True]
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


def test_a_selection_in_markdown_is_traced_to_its_tokens(page, server):
    page.open(server)
    text = "# Öl\r\n\r\n1. 1 **fox**\n   > a [fox](mailto:fox) fox\n\n```py\npy = 'fox'\n```\n\n| a |\n|-|\n| fox |"
    page.run(f"""import('./markdown.js').then(({{Prose}}) => {{
        window.prose = new Prose(one('#welcome'));
        prose.show({json.dumps(text)}, [], []);
    }})""")
    page.until("window.prose != null")

    def starts(word):
        return page.run(f"""
            var walker = document.createTreeWalker(prose.root, NodeFilter.SHOW_TEXT), found = [];
            while (walker.nextNode()) for (const match of walker.currentNode.data.matchAll('{word}')) {{
                const range = new Range();
                range.setStart(walker.currentNode, match.index);
                range.setEnd(walker.currentNode, match.index + {len(word)});
                found.push(prose.spanOf(range)?.[0]);
            }}
            found""")

    assert starts("fox") == [match.start() for match in re.finditer("(?<!:)fox", text)]
    assert starts("1") == [text.index("1 **")]
    assert starts("py") == [None, None, text.index("py =")]  # "py" and "Copy" in the caption are not the reply's.


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_markdown_and_code(page, scripted, scheme):
    with scripted(MARKDOWN) as server:
        page.open(server, scheme=scheme)
        page.ask("Hi")
        page.photograph(f"markdown-{scheme}")
        expected = {
            "h2": ["Greetings"],
            "strong": ["bold"],
            "em": ["slanted"],
            "p > code": ["inline <code>"],
            'a[href="https://example.invalid/a"]': ["read on"],
            "ol > li > ul > li": ["first", "second"],
            "pre": [CODE],
            ".code-keyword": ["def", "return"],
            ".code-comment": ["# Say <b>hello</b>."],
            "td.right": ["12"],
            "blockquote": ["A quotation."],
        }
        assert {selector: page.texts(f".answer {selector}") for selector in expected} == expected


def test_markdown_keeps_special_characters(page, scripted):
    recipe, address = "all:\n\techo '&lt;' && true", "https://example.invalid/?a=1&b=2"
    blocks = "".join(f"\n\n```{language}\n{recipe}\n```" for language in ("makefile", "", "constructor"))
    with scripted(f'1 < 2 &amp; "it\'s" \\< `&lt; <` {address}{blocks}') as server:
        page.open(server)
        page.ask("Hi")
        assert page.texts(".answer p") == [f'1 < 2 &amp; "it\'s" < &lt; < {address}']
        assert page.run("all('.answer a').map((link) => link.href)") == [address]
        assert page.texts(".answer pre") == [recipe] * 3


def test_markdown_loads_nothing_and_runs_nothing(page, scripted):
    script = "[press](javascript:document.title=1)"
    with socket.create_server(("127.0.0.1", 0)) as other_site:
        picture = f"http://127.0.0.1:{other_site.getsockname()[1]}/cat.png"
        with scripted(f"![a cat]({picture}) {script}\n\n<div>\n**bold**\n</div>") as server:
            page.open(server)
            page.ask("Hi")
            assert page.texts(".answer p") == [f"a cat {script}", "<div>\nbold", "</div>"]
            assert page.run("all('.answer a').map((link) => link.href)") == [picture]
            assert page.run("all('.answer img, .answer div').length") == 0
        assert select.select([other_site], [], [], 0)[0] == []


@pytest.mark.parametrize("host", ["127.0.0.1", INSECURE_HOST])
def test_copy(page, scripted, host):
    with scripted(MARKDOWN) as server:
        page.open(server, host=host)
        assert page.run("isSecureContext") == (host != INSECURE_HOST)
        page.ask(f"Hi, {host}")
        for button, text in {"figure .copy": CODE, "footer .copy": MARKDOWN, ".asked .copy": f"Hi, {host}"}.items():
            page.click(button)
            page.until(f"one('{button}').textContent == 'Copied'")
            assert page.pasted() == text


def test_edit(page, server):
    page.open(server)
    for question in (SUM, STORY, SUM):
        page.ask(question)
    page.click(".reply .edit", 0)
    assert page.run("one('.editor textarea').value") == "The answer is 15."
    page.enter(".editor textarea", "It is *fifteen*.")
    assert page.texts(".answer em") == ["fifteen"]

    page.click(".asked .edit", 1)
    page.photograph("editing")
    page.click(".editor [type=reset]")
    assert page.texts(".question") == [SUM, STORY, SUM]
    page.click(".asked .edit", 1)
    page.enter(".editor textarea", "What is 2 plus 2?")
    page.answer()
    assert page.texts(".question") == [SUM, "What is 2 plus 2?"]
    sent = [message["content"] for message in page.requests()[-1]["messages"]]
    assert sent == [SUM, "It is *fifteen*.", "What is 2 plus 2?"]


def test_the_chat_and_settings_survive_a_reload(page, shared_server):
    page.open(shared_server("nemotron"))
    page.click("#methods label:has([value=diffusion])")
    for field, text in {"[name=block_length]": "16", "[name=seed]": "3", "#system": "Be brief."}.items():
        page.type(field, text)
    page.click("#marks")
    page.ask(SUM)
    page.click("#race")
    page.answer()
    page.type("#message", "Not sent yet")
    state = "[one('#conversation').innerText, all('input, textarea').map((field) => [field.value, field.checked])]"
    before = page.run(state)
    page.reload()
    assert page.run(state) == before
    page.seek(1)
    assert page.run("all('.draft').length") == 1

    page.ask(STORY)
    request = page.requests()[-1]
    assert (request["generation_mode"], request["block_length"], request["seed"]) == ("diffusion", 16, 3)
    assert [message["role"] for message in request["messages"]] == ["system", "user", "assistant", "user"]
    page.click("#clear")
    page.reload()
    assert page.texts(".turn") == []


@pytest.mark.parametrize(("family", "method"), [("qwen3", "dflash"), ("qwen3", "ngram"), ("diffusion-gemma", "turbo")])
def test_race(page, shared_server, family, method):
    page.open(shared_server(family))
    page.type("#message", STORY)
    page.click("#methods label:has([value=plain])")
    assert page.run("one('#race').disabled")
    page.click(f"#methods label:has([value={method}])")
    page.type("[name=temperature]", "1")
    page.click("#race")
    page.answer()
    page.photograph(f"race-{family}-{method}")

    plain, rival = page.requests()
    assert plain["draft_kind"] == "none"
    assert all(plain[field] == rival[field] for field in ("messages", "seed", "temperature"))
    assert plain["cache_salt"] != rival["cache_salt"]  # Or lookup would copy the plain reply.
    left, right = page.run("all('.lane').map((lane) => lane.getBoundingClientRect().toJSON())")
    assert left["top"] == right["top"]
    assert left["right"] < right["left"]
    slow, fast = (float(re.search(r"([\d.]+) tokens/s", figures)[1]) for figures in page.texts(".figures"))
    (verdict,) = page.texts(".verdict")
    assert float(re.search(r"([\d.]+)×", verdict)[1]) == pytest.approx(fast / slow, rel=0.02, abs=0.01)
    assert "the same text" in verdict or method == "turbo"


@pytest.mark.parametrize("drafter", ["qwen3", "qwen3-dflash2", "qwen3-dspark", "qwen3-eagle3"])
def test_a_loaded_drafter_is_the_first_choice(page, serve, models, drafter):
    with serve(models / "qwen3", "--draft-model", models / drafter) as server:
        page.open(server)
        assert page.ask(SUM) == "The answer is 15."
        assert page.requests()[0]["draft_kind"] == (drafter.partition("-")[2] or "model")


def test_phone(page, scripted):
    with scripted(MARKDOWN, "--served-model-name", "owner/" + "a-long-name-" * 6) as server:
        page.open(server, phone=True, host=INSECURE_HOST)
        assert page.run("one('#scroller').clientHeight / innerHeight") > 0.7
        page.click("#unfold")
        page.type("[name=seed]", "3")
        page.photograph("phone-settings")
        page.click("#unfold")
        page.enter("#message", "Hi")
        assert page.run("one('#message').value") == "Hi\n"
        for button in ("send", "race"):
            page.click(f"#{button}")
            page.answer()
            page.photograph(f"phone-{button}")
            assert page.run("[document.documentElement.scrollWidth, one('#scroller').scrollWidth]") == [390, 390]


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
        page.open(server)
        page.enter("#key", "wrong")
        page.until("one('#problem').textContent.includes('wrong')")
        page.enter("#key", "sesame")
        page.until("!one('#send').disabled")
        page.enter("#message", "owl " * 300)
        page.until("one('.reply .error').textContent.includes('256')")
        page.enter("#message", "What is 6 plus 9?")
        page.until("all('.answer').at(-1).textContent == 'The answer is 15.'")
        page.until("one('#stop').hidden")
        page.reload()
        assert page.run("[one('#unlock').hidden, one('#send').disabled]") == [True, False]


def test_stop_frees_the_slot(page, serve, models, tmp_path):
    with serve(with_long_context(models / "qwen3", tmp_path / "model"), "--ignore-eos") as server:
        page.open(server)
        page.enter("#message", STORY)
        page.until("one('.answer').textContent.includes('Hana')")
        page.run("one('#stop').click()")
        assert "Hana" in page.answer()
        server.wait_for_load(running=0)


def test_a_canvas_is_shown_while_it_forms_and_a_stopped_race_has_no_verdict(page, serve, models, tmp_path):
    with serve(with_long_context(models / "nemotron", tmp_path / "model"), "--ignore-eos") as server:
        page.open(server)
        page.click("#methods label:has([value=diffusion])")
        page.enter("#message", STORY)
        page.until("one('[aria-busy=true] .answer .draft .guess') != null")
        page.click("#stop")
        page.answer()
        page.click("#race")
        page.until("one('.race .answer').textContent.includes('Hana')")
        page.click("#stop")
        page.answer()
        assert (page.texts(".draft"), page.texts(".race .verdict")) == ([], [""])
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
