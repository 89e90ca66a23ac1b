"""A conversation is taken as clients send it, and adapted to what the template takes."""

import base64
import io
import json
import shutil
import subprocess
from importlib.metadata import distribution

import pytest
from PIL import Image
from serving import with_long_context
from tokenizers import Tokenizer


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(*arguments):
    made = [
        {"id": f"call_{n}", "type": "function", "function": {"name": "note", "arguments": text}}
        for n, text in enumerate(arguments)
    ]
    return [
        say("assistant", None, tool_calls=made),
        *(say("tool", f"@result{n}", tool_call_id=f"call_{n}") for n in range(len(made))),
    ]


def published(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


@pytest.fixture
def run(build_dir, models, tmp_path):
    """Gives the results of some conversations under a template, each with its `prompt` as text."""

    def call(template, conversations, model="qwen3", **options):
        shutil.rmtree(tmp_path / model, ignore_errors=True)
        folder = with_long_context(models / model, tmp_path / model)
        if template:
            (folder / "chat_template.jinja").write_text(template)
        lines = "".join(
            json.dumps({"messages": messages, "max_tokens": 1} | options) + "\n" for messages in conversations
        )
        command = [build_dir / "stretto", "batch", "--model", folder, "--threads", "1", "-"]
        done = subprocess.run(command, input=lines, capture_output=True, encoding="utf-8", check=False)
        results = [json.loads(line) for line in done.stdout.split("\n") if line]
        assert [result.get("error") for result in results] == [None] * len(conversations), done.stderr
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        return [r | {"prompt": tokenizer.decode(r["prompt_token_ids"], skip_special_tokens=False)} for r in results]

    return call


CONVERSATIONS = [
    [say("system", "@a"), say("developer", "@b"), say("system", "@c"), say("user", "@d")],
    [say("user", "@a"), say("assistant", "@b"), say("system", "@c"), say("user", "@d"), say("user", "@e")],
    [say("system", None), say("user", "@a"), say("assistant", "@b", tool_calls=[]), {"role": "user"}],
    [say("user", "@a"), *calls('{"text": "@cut sho', " ", "[1]", None, '"{\\"text\\": \\"@twice\\"}"')],
]


@pytest.mark.parametrize("name", ["qwen3_5_think", "llama3_1", "gemma4", "gemma3", "mistral_medium_3_5"])
def test_no_part_of_a_history_is_refused_or_lost(run, name):
    model = "gemma4" if name == "gemma4" else "qwen3"
    conversations = CONVERSATIONS[:3] if name == "gemma3" else CONVERSATIONS  # It has no place for calls.
    for messages, result in zip(conversations, run(published(name), conversations, model), strict=True):
        for word in json.dumps(messages).replace("\\", " ").replace('"', " ").split():
            assert not word.startswith("@") or word in result["prompt"]


def test_call_ids_are_renumbered_for_a_template_that_demands_it(run):
    template = (
        "{% for m in messages %}{{ m.content }}{% for id in (m.tool_calls or []) | map(attribute='id') | list + "
        "([m.tool_call_id] if m.role == 'tool' else []) %}"
        "{{ raise_exception('nine') if id | length != 9 else ' ' + id + ' ' }}{% endfor %}{% endfor %}"
    )
    [result] = run(template, [[say("user", "Go"), *calls("{}", "{}")]])
    _, first, second, _, first_answered, _, second_answered = result["prompt"].split()
    assert first == first_answered != second == second_answered


def test_half_an_emoji_is_a_replacement_character(run):
    [result] = run(None, [[say("user", "a\ud83d b\udc00 \U0001f989 \\ud83d")]])
    assert "a\ufffd b\ufffd \U0001f989 \\ud83d" in result["prompt"]


@pytest.mark.parametrize("file_format", ["WebP", "GIF"])
def test_a_tool_s_image_goes_where_the_template_puts_it(run, file_format):
    file = io.BytesIO()
    Image.new("RGB", (16, 16), "red").save(file, file_format)
    url = f"data:image/{file_format};base64,{base64.b64encode(file.getvalue()).decode()}"
    messages = [say("user", "Look."), *calls("{}")]
    messages[-1]["content"] = [{"type": "text", "text": "The page."}, {"type": "image_url", "image_url": {"url": url}}]
    [result] = run(published("diffusion_gemma"), [messages], "diffusion-gemma")
    assert 'The page.<|"|>}<tool_response|><|image>' in result["prompt"]


def test_the_final_message_is_continued(run):
    messages = [say("user", "Count from 3 to 9."), say("assistant", "3, 4,")]
    [result] = run(None, [messages], continue_final_message=True, max_tokens=30, temperature=0)
    assert result["prompt"].endswith("assistant\n3, 4,")
    assert result["text"] == " 5, 6, 7, 8, 9."
    messages[-1]["content"] += " "
    for model, end in (("qwen3", "4, "), ("gemma4", "4,")):  # Gemma's template trims.
        assert run(None, [messages], model, continue_final_message=True)[0]["prompt"].endswith(end)
