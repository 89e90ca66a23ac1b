"""The chat templates that the trl package ships, against transformers' rendering."""

import importlib.util
from pathlib import Path

import pytest

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
CORE = [
    "diffusion_gemma",
    "gemma4",
    "llama3",
    "llama3_1",
    "llama3_2",
    "nemotron_3_nano",
    "nemotron_3_super",
    "qwen3",
    "qwen3_5_nothink",
    "qwen3_5_think",
    "smollm2",
]
OTHERS = [pytest.param(p.stem, marks=pytest.mark.slow) for p in sorted(FOLDER.glob("*.jinja")) if p.stem not in CORE]

CONTROL = "<|stop_here|>"
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
OPTIONS = [{}, {"enable_thinking": True}, {"enable_thinking": False}, {"add_generation_prompt": False}]

PROPERTIES = {
    "city": {"type": "string", "description": 'A "city", such as Zürich or 東京 <b>&</b>'},
    "unit": {"type": "string", "enum": ["celsius", "it's cold"], "default": "celsius", "nullable": True},
    "days": {"type": "integer", "minimum": 1, "maximum": 2**64 - 1},
    "hours": {"type": "array", "items": {"type": "number", "multipleOf": 0.25}, "description": "Line\nbreak"},
    "place": {"type": "object", "properties": {"Lat": {"type": "number"}, "alt": {"type": "number"}}, "required": []},
    "note": {"type": ["string", "null"]},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Tells the weather.",
            "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]},
        },
    },
    {
        "type": "function",
        "function": {"name": "time", "description": "", "parameters": {"type": "object", "properties": {}}},
    },
]
ARGUMENTS = {"city": 'Zürich "old"\n', "days": 3, "hours": [1.0, 1e-07], "place": {"alt": None, "Lat": True}}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(number, name, arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(number, name, content):
    return say("tool", content, name=name, tool_call_id=f"call0000{number}")


def part(text):
    return {"type": "text", "text": text}


ASK = say("user", f"  Wie spät ist es? 🙂 {CONTROL}\u00a0\n")
SYSTEM = say("system", "Be brief.\n")
CALLS = [call(1, "weather", ARGUMENTS), call(2, "time", {})]
RESULTS = [result(1, "weather", f'{{"sky": "{CONTROL}"}}'), result(2, "time", "noon")]
CONVERSATIONS = {
    "one turn": ([ASK], None),
    "many turns": ([SYSTEM, ASK, say("assistant", " Noon. "), say("user", ""), say("assistant", "Yes?"), ASK], None),
    "reasoning": ([ASK, say("assistant", "Noon.", reasoning_content="\nLook up.\n")] * 2, None),
    "inline reasoning": ([ASK, say("assistant", "<think>\nLook up.\n</think>\n\nNoon.")] * 2, None),
    "parts": ([say("system", [part("Be brief.")]), say("user", [{"type": "image"}, part(CONTROL), part(" b ")])], None),
    "assistant parts": ([say("user", [part("a")]), say("assistant", [part("b")]), say("user", [part(CONTROL)])], None),
    "tools": ([ASK], TOOLS),
    "no tools": ([SYSTEM, ASK], []),
    "one call": ([SYSTEM, ASK, say("assistant", None, tool_calls=CALLS[:1]), RESULTS[0]], TOOLS),
    "two calls": (
        [ASK, say("assistant", "Wait.", reasoning="Ask.", tool_calls=CALLS), *RESULTS, say("assistant", "Sun."), ASK],
        TOOLS,
    ),
    "string arguments": ([ASK, say("assistant", "", tool_calls=[call(1, "weather", '{"a": 1}')]), RESULTS[0]], TOOLS),
    "odd order": ([say("developer", "Hm."), say("assistant", "Hi."), ASK, ASK, SYSTEM], None),
    "empty": ([], None),
}


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", CORE + OTHERS)
def test_renders_as_transformers_and_marks_the_users_text(driver, reference, name):
    source = source_of(name)
    rendered = 0
    for title, (messages, tools) in CONVERSATIONS.items():
        for options in OPTIONS:
            request = {"source": source, "messages": messages, "tools": tools, "variables": TOKENS | options}
            expected = reference(**request)
            answer = driver(**request)
            if expected is None:
                assert "rejected" in answer, (title, options)
                continue
            # The second rendering covers a clock that ticked in between.
            assert answer.get("text") == expected or answer.get("text", answer) == reference(**request), (
                title,
                options,
            )
            text = answer["text"].encode()
            marked = b"\0".join(text[begin:end] for begin, end in answer["untrusted"])
            assert marked.count(CONTROL.encode()) == text.count(CONTROL.encode()), (title, options)
            assert b"Be brief" not in marked
            assert b"Noon" not in marked
            rendered += 1
    assert rendered >= len(OPTIONS)


@pytest.mark.parametrize("name", CORE)
def test_a_long_conversation_is_within_the_limits(driver, name):
    messages = [say(role, f"{role} {turn} " * 40) for turn in range(1000) for role in ("user", "assistant")]
    answer = driver(source=source_of(name), messages=messages, variables=TOKENS)
    assert len(answer["untrusted"]) == 1000


@pytest.mark.parametrize(
    ("name", "expected"), [("qwen3", False), ("llama3_1", False), ("qwen3_5_think", True), ("gemma4", True)]
)
def test_detects_templates_that_take_content_parts(driver, name, expected):
    assert driver(source=source_of(name), messages=[ASK], variables=TOKENS)["iterates_content"] == expected
