"""The reply parser reads back what the published chat templates write."""

import json
from importlib.metadata import distribution

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

THOUGHT = "First this.\n\nThen that."
ARGUMENTS = {
    "code": 'if a < b:\n    print("Malmö, {x}: 1")',
    "zip": "01234",
    "digits": "42",
    "count": -3,
    "ratio": 0.5,
    "exact": True,
    "tags": ["a", "b, c"],
    "place": {"city": "Αθήνα", "at": [1, 2]},
}
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
PROPERTIES = {key: {"type": TYPES[type(value)], "description": key} for key, value in ARGUMENTS.items()}
FUNCTION = {"name": "run", "description": "Runs.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "run", "arguments": ARGUMENTS}

# A family's special tokens, of which the first ends a reply, and its other added tokens.
CHATML = (["<|im_end|>", "<|im_start|>"], ["<think>", "</think>", "<tool_call>", "</tool_call>"])
CHATML_SPELLED_OUT = (CHATML[0], [])
LLAMA = (["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"], [])
GEMMA = (["<|tool_response>", "<|turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'], [])


def byte_tokenizer(special, added):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    return tokenizer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tokens", "thinks", "calls"),
    [
        ("qwen2_5", CHATML, False, 2),
        ("qwen3", CHATML, True, 2),
        ("qwen3_5_think", CHATML, True, 2),
        ("nemotron_3_nano", CHATML, True, 2),
        ("nemotron_3_nano", CHATML_SPELLED_OUT, True, 2),
        ("llama3_1", LLAMA, False, 1),
        ("llama3_2", LLAMA, False, 1),
        ("gemma4", GEMMA, True, 2),
        ("diffusion_gemma", GEMMA, True, 2),
    ],
)
def test_published_templates(drive, name, tokens, thinks, calls):
    from transformers.utils.chat_template_utils import render_jinja_template

    template = distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()

    def render(messages, **options):
        texts, _ = render_jinja_template([messages], TOOLS, chat_template=template, enable_thinking=True, **options)
        return texts[0]

    question = {"role": "user", "content": "Go."}
    answer = {"role": "assistant", "content": "", "reasoning_content": THOUGHT}
    answer["tool_calls"] = [{"type": "function", "function": CALL}] * calls
    prompt, whole = render([question], add_generation_prompt=True), render([question, answer])
    assert whole.startswith(prompt)
    reply = whole.removeprefix(prompt).partition(tokens[0][0])[0]

    [parsed] = drive(
        byte_tokenizer(*tokens), [{"template": template, "prompt": prompt, "reply": reply, "tools": TOOLS}]
    )
    expected = {"content": "", "reasoning": THOUGHT if thinks else "", "calls": [CALL] * calls}
    assert json.dumps(parsed, sort_keys=True) == json.dumps(expected, sort_keys=True)
