"""What each keyword and each call syntax allows, and what is refused."""

import json
import shutil

import jsonschema
import pydantic
import pytest
from drawn_schemas import Kind, Word, ask, calls_of, draw_cases, objects, tool
from scripted_model import write_scripted_model
from serving import Server, user

PROMPT = "Write JSON for June the owl, age 26, from Perth."
WILD = {"temperature": 100}  # Every allowed token is about as likely as any other.


def nested(depth):
    return {"type": "null"} if depth == 0 else {"type": "array", "items": nested(depth - 1)}


def doubling(depth):
    """Written out, it would have 2 ** depth parts."""
    parts = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(depth)}
    return {"$ref": "#/$defs/d0", "$defs": parts | {f"d{depth}": {"type": "null"}}}


NODE = objects(tag={"const": "node"}, next={"$ref": "#"})
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
TRICKY = [
    objects(a=objects(title={"type": "boolean"}), b=objects(title={"type": "null"})),
    {"type": "object", "required": ["unlisted"], "additionalProperties": {"type": "boolean"}},
    {"$ref": "#/$defs/n", "maximum": 3, "$defs": {"n": {"type": "integer", "minimum": 1}}},
    {"allOf": [objects(a={"type": "null"}), objects(b={"type": "boolean"})]},
    {"type": "string", "anyOf": [{"maxLength": 1}, {"type": "integer"}]},
    {"oneOf": [NODE, objects(tag={"const": "end"})]},
    {"type": "object", "properties": {"no": False, "a": {"const": 1}, "b": {"const": 2}}, "maxProperties": 1},
    {"type": "object", "propertyNames": {"maxLength": 2}, "additionalProperties": {"const": 1}, "minProperties": 1},
    {"prefixItems": [{"const": 1}, {"const": 2}], "items": False, "minItems": 1},
    {"type": "array", "items": {"const": 0}, "minItems": 2, "maxItems": 3},
    {"type": "string", "minLength": 3, "maxLength": 5},
    {"type": "string", "minLength": 2, "maxLength": 70},
    {"anyOf": [objects(s={"maxLength": 66}, n={"const": 1}), objects(s={"maxLength": 90}, n={"const": 2})]},
    {"type": "string", "pattern": r"^\S{2,3}[^x]$"},
    *({"pattern": f"^{p}$"} for p in ("x(ab+)?y", "x(a*b)?y", "(a|bc){2,}d", "(a*b)+?é{2}\\x41?")),
    {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.001},
    {"type": "number", "minimum": -1e300, "maximum": -0.5},
    {"type": "integer", "minimum": 0.5},
    {"type": "number", "multipleOf": 7},
    *({"format": name} for name in ("date", "date-time", "duration", "ipv4", "ipv6", "uuid", "uuid4")),
    *({"format": name, "maxLength": 24} for name in ("email", "uri", "regex", "json-pointer", "colour")),
    {"pattern": "^[a-z]{1,129}$"},
    {"pattern": r"\.json$", "minLength": 7, "maxLength": 9},
    {"pattern": r'^"\\\n[😀-😂]\u00e9$'},
    {"pattern": r"^(?!\.)(?!.*\.\.)(?=.*b)[ab.]{4,6}$"},
    {"format": "date", "pattern": "^2024-02"},
    {"enum": ["a", "bb", 3, 30, [1], {"a": 1}], "maxLength": 1, "maximum": 5, "minItems": 2, "required": ["b"]},
    {"type": "integer", "minimum": -(2**53), "maximum": 2**53, "multipleOf": 5},
    {"type": "integer", "minimum": -103, "exclusiveMaximum": -97},
    {"type": "number", "exclusiveMinimum": 0.3, "maximum": 1.1},
    {
        "patternProperties": {"^a{1,3}$": {"const": 1}, "^[ab]$": {"type": "null"}},
        "minProperties": 1,
        "maxProperties": 2,
    },
    objects(a={"type": "integer"}) | {"patternProperties": {"^[ab]$": {"enum": [4, "x"]}}, "maxProperties": 2},
    {"allOf": [objects(a={"minimum": 2}), {"properties": {"a": {"type": "integer", "maximum": 3}}}]},
    {
        "allOf": [
            {"properties": {"a": {"const": 1}, "b": {"const": 1}}},
            objects(a={}) | {"additionalProperties": False},
        ]
    },
    {"properties": {"next": {"allOf": [{"$ref": "#"}, objects(n={"const": 1})]}}},
    {"properties": {"never": {"type": "string", "enum": [1]}, "nor": {"not": {}}}},
    {"type": "array", "items": {"enum": [1, 2, "a"]}, "uniqueItems": True, "minItems": 2},
    {"type": "array", "items": {"enum": list(range(12))}, "uniqueItems": True, "maxItems": 4},
    {"properties": {"a": {"const": 1}, "b": {"const": 2}}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    {"type": "string", "maxLength": 2, "pattern": "^[ab]+$", "not": {"enum": ["a", "ab"]}},
    {"oneOf": [{"type": "string", "pattern": "^[ab]$"}, {"type": "string", "pattern": "^[bc]$"}, {"enum": ["c", 1]}]},
    objects(k={"enum": [1, 2]})
    | {"if": objects(k={"const": 1}), "then": objects(a={"const": 1}), "else": objects(b={"const": 2})},
    {"properties": {"a": {"const": 1}, "b": {"const": 2}}, "dependentRequired": {"a": ["b"]}},
    {
        "$ref": "#/$defs/a%20b",
        "$defs": {"a b": {"$id": "http://x/b", "$ref": "#/$defs/c", "$defs": {"c": {"const": 1}}}},
    },
    DRAFT_4 | {"type": "integer", "minimum": 1, "exclusiveMinimum": True, "maximum": 3, "exclusiveMaximum": False},
    DRAFT_4 | {"type": "array", "items": [{"enum": [1]}, {"type": "null"}], "additionalItems": False},
    DRAFT_4 | {"properties": {"a": {"$ref": "#n"}}, "required": ["a"], "definitions": {"n": {"id": "#n", "enum": [7]}}},
]


def test_random_tokens_stay_within_tricky_schemas(batch):
    seeds = range(4)
    results = batch(
        "qwen3", [ask(PROMPT, s, seed=n, draft_kind="none", max_tokens=150, **WILD) for s in TRICKY for n in seeds]
    )
    for index, schema in enumerate(TRICKY):
        replies = results[index * len(seeds) : (index + 1) * len(seeds)]
        texts = [reply["text"] for reply in replies if reply["finish_reason"] == "stop"]
        assert texts, schema
        for text in texts:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


REFUSED = [
    *((word, {word: {}}) for word in ("not", "contains", "unevaluatedProperties")),
    ("uniqueItems", objects(a={"type": "array", "uniqueItems": True})),
    ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}),
    ("multipleOf", {"type": "number", "multipleOf": 0.1}),
    ("maxLength", {"type": "string", "pattern": "a{4}", "maxLength": 3}),
    ("minLength", {"type": "string", "minLength": 10**12}),
    ("minItems", {"type": "array", "minItems": 3, "maxItems": 2}),
    ("minProperties", {"type": "object", "minProperties": 2}),
    ("minimum", {"type": "number", "minimum": 1e-9, "maximum": 2e-9}),
    ("exclusiveMinimum", {"type": "number", "exclusiveMinimum": "1"}),
    ("format", {"type": "string", "format": "date", "pattern": "x"}),
    ("enum", {"enum": []}),
    ("type", {"type": "text"}),
    ("required", {"type": "object", "required": ["a"], "additionalProperties": False}),
    ("required", {"allOf": [objects(a={}), {"additionalProperties": False}]}),
    *(("pattern", {"pattern": p}) for p in ("(?<=a)b", r"(a)\1", "a^b", "(a", "[a", "^((a{99}){99}){99}$")),
    ("pattern", {"pattern": "(" * 900 + ")" * 900}),
    *(("$ref", {"$ref": target}) for target in ("#", "#/nowhere", "other.json", 3)),
    ("$ref", {"allOf": [{"$ref": "#"}]}),
    ("nested", nested(70)),
    ("too large", doubling(25)),
    ("too large", {"enum": list(range(60000))}),
    ("too large", {"enum": [f"word {n}" for n in range(20000)]}),
    ("const", {"const": "ab" * 150000}),
    ("larger than", {"description": "x" * (1 << 20)}),
]


def test_a_refusal_names_its_cause(batch):
    results = batch("qwen3", [ask(PROMPT, schema) for _, schema in REFUSED])
    assert [
        (word, result)
        for (word, _), result in zip(REFUSED, results, strict=True)
        if word not in result.get("error", "")
    ] == []


def test_bad_options_are_refused(batch):
    cases = {
        "type is text, json_object or json_schema": {"response_format": {"type": "yaml"}},
        "json_schema.schema": {"response_format": {"type": "json_schema"}},
        "needs tools": {"tool_choice": "required"},
        "not in tools": {"tool_choice": {"type": "function", "function": {"name": "g"}}, "tools": [tool("f", {})]},
        "tool_choice must be": {"tool_choice": "always"},
        "tool 'f': contains cannot": {"tools": [tool("f", {"contains": {}}, strict=True)]},
        "ignore_eos": {"response_format": {"type": "json_object"}, "ignore_eos": True},
    }
    for words, result in zip(
        cases, batch("qwen3", [ask(PROMPT, **options) for options in cases.values()]), strict=True
    ):
        assert words in result["error"]


@pytest.mark.parametrize(
    ("model", "mention", "options"),
    [
        ("qwen3", "", {}),
        ("qwen3", "<|python_tag|>", {}),
        ("qwen3", "[TOOL_CALLS]", {}),
        ("qwen3", "[TOOL_CALLS][ARGS]", {}),
        ("nemotron", "<function=", {"generation_mode": "diffusion"}),
        ("gemma4", "", {}),
        ("diffusion-gemma", "", {}),
    ],
)
def test_a_named_function_is_called(batch, models, tmp_path, model, mention, options):
    """A template picks the call syntax by mentioning its markers."""
    folder = shutil.copytree(models / model, tmp_path / model)
    with (folder / "chat_template.jinja").open("a") as template:
        template.write(f"{{# {mention} #}}")
    schemas, requests = zip(*draw_cases(12), strict=True)
    if mention == "<function=":
        schemas = [{key: schema[key] for key in schema if key != "minProperties"} for schema in schemas]
    choice = {"tool_choice": {"type": "function", "function": {"name": "f"}}, "enable_thinking": False, **options}
    tools = [{"tools": [tool("other", {}), tool("f", schema)]} for schema in schemas]
    results = batch(folder, [request | choice | extra for request, extra in zip(requests, tools, strict=True)])
    for schema, result in zip(schemas, results, strict=True):
        assert (result.get("finish_reason"), result.get("text")) == ("stop", ""), result
        ((name, arguments),) = calls_of(result)
        assert name == "f"
        jsonschema.validate(arguments, schema)


PLACE = objects(town={"type": "string"}, days={"type": "array", "items": {"type": "integer"}})
ARGUMENTS = {"town": 'Å "b"\n</p>', "days": [1, 2]}
XML = '<parameter=town>\nÅ "b"\n</p>\n</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n'
CALLS = {
    "hermes": ("", f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': ARGUMENTS})}\n</tool_call>"),
    "llama": ("<|python_tag|>", json.dumps({"name": "f", "parameters": ARGUMENTS})),
    "mistral": ("[TOOL_CALLS][ARGS]", f"[TOOL_CALLS]f[ARGS]{json.dumps(ARGUMENTS)}"),
    "mistral list": ("[TOOL_CALLS]", "[TOOL_CALLS] " + json.dumps([{"name": "f", "arguments": ARGUMENTS}])),
    "xml": ("<tool_call><function=", f"<tool_call>\n<function=f>\n{XML}</function>\n</tool_call>"),
    "gemma": ("<|tool_call>", '<|tool_call>call:f{days:[1,2],town:<|"|>Å "b"\n</p><|"|>}<tool_call|>'),
}


@pytest.fixture
def reply_to(batch, tmp_path):
    """Gives the result of a model that wants to give this reply, and checks that the request left it alone."""

    def call(reply, options, mention="", prompt_end=""):
        special = ["<|end|>", "<|python_tag|>", "<|tool_call>", "<tool_call|>", '<|"|>', "[TOOL_CALLS]", "[ARGS]"]
        added = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
        template = f"{{# {mention or '<tool_call>'} #}}Go{prompt_end}{{{{ '\\n' }}}}"
        folder = write_scripted_model(tmp_path, template, reply, special, added)
        free, result = batch(folder, [ask(PROMPT), ask(PROMPT, **options)])
        assert result["token_ids"] == free["token_ids"]
        return result

    return call


@pytest.mark.parametrize("form", CALLS)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_family_s_own_call_is_left_alone(reply_to, form, choice):
    mention, reply = CALLS[form]
    result = reply_to(reply, {"tools": [tool("g", {}), tool("f", PLACE, strict=True)], "tool_choice": choice}, mention)
    assert calls_of(result) == [("f", ARGUMENTS)]


@pytest.mark.parametrize("strict", [False, True])
def test_a_string_may_hold_a_marker(reply_to, strict):
    arguments = {"town": "a call ends at </tool_call> here", "days": []}
    reply = f"<tool_call>{json.dumps({'name': 'f', 'arguments': arguments})}</tool_call>"
    assert calls_of(reply_to(reply, {"tools": [tool("f", PLACE, strict=strict)]})) == [("f", arguments)]


def test_a_call_may_end_a_thought_that_is_never_closed(reply_to):
    options = {"tools": [tool("f", PLACE)]}
    result = reply_to("Worth a call.\n\n" + CALLS["xml"][1], options, CALLS["xml"][0], prompt_end="<think>")
    assert (result["reasoning_content"], calls_of(result)) == ("Worth a call.", [("f", ARGUMENTS)])


@pytest.mark.parametrize("style", [{"separators": (",", ":")}, {"indent": 4}, {"indent": "\t", "ensure_ascii": False}])
def test_a_model_s_own_white_space_is_left_alone_after_its_thought(reply_to, style):
    reply = "Not JSON yet.</think>\n\n" + json.dumps(ARGUMENTS, **style)
    result = reply_to(reply, {"schema": PLACE}, prompt_end="<think>")
    assert (result["reasoning_content"], json.loads(result["text"])) == ("Not JSON yet.", ARGUMENTS)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"format": "email"}, "a.b+c@mail-1.example.org"),
        ({"format": "uri"}, "https://example.org:8080/a%20b?c=d#e"),
        ({"pattern": "^https://"}, "https://example.org/é"),
        ({"pattern": r"\d{3}"}, "room 101, left"),
        ({"pattern": r"^\p{Lu}\p{L}+$"}, "Αθήνα"),
        ({"type": "string", "maxLength": 200}, "é\n" * 100),
        ({"type": "number", "minimum": -1.1, "maximum": 0.3}, -1.1),
        ({"type": "number", "minimum": 123456789012345.5, "maximum": 123456789012345.5}, 123456789012345.5),
        ({"type": "integer", "exclusiveMinimum": 2**53, "exclusiveMaximum": 2**53 + 2}, 2**53 + 1),
        ({"type": "integer", "minimum": -(2**59) - 1, "maximum": -(2**59) - 1}, -(2**59) - 1),
        ({"enum": [2**64 - 1, 2**64 - 2], "exclusiveMinimum": 2**64 - 2}, 2**64 - 1),
        ({"properties": {"a": {}}, "patternProperties": {"^x-": {"type": "integer"}}}, {"a": 1, "x-b": 2, "x-c": 3}),
        ({"format": "date-time"}, "2024-02-29T23:59:59.5+01:00"),
        ({"type": "array", "minItems": 130, "maxItems": 131}, [0] * 131),
        ({"type": "string", "minLength": 3, "maxLength": 3}, '\n"🦉'),
    ],
)
def test_a_value_at_the_edge_of_its_schema_is_left_alone(reply_to, schema, value):
    assert json.loads(reply_to(json.dumps(value), {"schema": schema})["text"]) == value


def test_with_tools_and_a_schema_the_model_may_still_call(reply_to):
    result = reply_to(CALLS["hermes"][1], {"tools": [tool("f", PLACE)], "schema": {"type": "null"}})
    assert calls_of(result) == [("f", ARGUMENTS)]


class Animal(pydantic.BaseModel):
    name: Word
    kind: Kind
    age: int
    city: Word | None


@pytest.mark.parametrize("model", ["qwen3", "diffusion-gemma"])
def test_the_openai_client_parses_a_pydantic_model(build_dir, models, model):
    with Server(build_dir, models / model) as server:
        completion = server.client().chat.completions.parse(
            model=model, messages=user(PROMPT), response_format=Animal, temperature=0, seed=1
        )
        refusal = server.fetch("/v1/chat/completions", ask(PROMPT, {"uniqueItems": True}))
    assert completion.choices[0].message.parsed == Animal(name="June", kind=Kind.OWL, age=26, city="Perth")
    assert refusal.status == 400
    assert "uniqueItems" in refusal.json["error"]["message"]
