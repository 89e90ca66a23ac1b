"""Tools that are not strict, templates that know no tools or an unknown syntax, and the other constraints' refusals."""

import json
import subprocess

import jsonschema
from drawn_schemas import ask, calls_of, objects, tool
from scripted_model import write_scripted_model

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}{{ '<|start|>assistant\\n' }}"
)
SPECIAL = ["<|end|>", "<|start|>"]


def test_a_tool_that_is_not_strict_is_held_to_what_can_be_enforced(batch):
    enforceable = {"type": "array", "items": {"const": 1}, "maxItems": 2}
    loose = [enforceable | {"uniqueItems": True}, enforceable | {"contains": {}}, enforceable | {"$ref": "other.json"}]
    broken = [objects(to={"type": "text"}), {"type": "object", "required": ["a"], "additionalProperties": False}, 7]
    forced = {"tool_choice": "required", "enable_thinking": False, "parallel_tool_calls": False}
    requests = [ask("Go.", tools=[tool("f", objects(to=schema))], **forced) for schema in loose]
    requests += [ask("Go.", tools=[tool("f", schema), tool("<g>", {})], max_tokens=2, **forced) for schema in broken]
    results = batch("qwen3", requests)
    assert [result.get("error") for result in results] == [None] * 6
    for result in results[:3]:
        [(_, arguments)] = calls_of(result)
        jsonschema.validate(arguments, objects(to=enforceable))


def test_a_template_that_knows_no_tools_gets_the_general_syntax(batch, tmp_path):
    calls = [{"name": "f", "arguments": {"n": n}} for n in (1, 2)]
    reply = f"<tool_call>{json.dumps(calls)}</tool_call>"
    folder = write_scripted_model(tmp_path, CHATML, reply, SPECIAL, [])
    request = ask("Go.", tools=[tool("f", objects(n={"type": "integer"}), description="Counts sheep.")])
    history = [
        *request["messages"],
        {"role": "assistant", "tool_calls": [{"id": "a", "function": call} for call in calls]},
        *({"role": "tool", "tool_call_id": "a", "content": text} for text in ("one", "two")),
    ]
    first, second = batch(folder, [request, request | {"messages": history}])
    assert calls_of(first) == [("f", {"n": 1}), ("f", {"n": 2})]
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    letters = {number: letter for letter, number in vocabulary.items()}
    prompt = (
        "".join(letters.get(token, "|") for token in second["prompt_token_ids"]).replace("Ġ", " ").replace("Ċ", "\n")
    )
    assert prompt.index("Counts sheep.") < prompt.index("|assistant\n" + reply) < prompt.index("one\n\ntwo")
    assert "|tool" not in prompt


def test_a_call_syntax_that_is_not_known_gets_a_warning(build_dir, tmp_path):
    reply = "<tool_call>f\n<arg_key>n</arg_key></tool_call>"
    template = "{{ tools }}{# <tool_call><arg_key> #}" + CHATML
    folder = write_scripted_model(tmp_path, template, reply, SPECIAL, [])
    lines = "".join(json.dumps(ask("Go.", tools=[tool("f", {}, strict=strict)])) + "\n" for strict in (False, True))
    command = [build_dir / "stretto", "batch", "--model", folder, "--threads", "1", "-"]
    done = subprocess.run(command, input=lines, capture_output=True, text=True, check=False)
    loose, strict = map(json.loads, done.stdout.splitlines())
    assert done.stderr.count("syntax for tool calls is not known") == 1
    assert loose["text"] == reply
    assert "cannot be enforced" in strict["error"]


def test_a_verbatim_answer_follows_a_thought(batch):
    [result] = batch("qwen3", [ask("What is 6 plus 9?", regex=r" \d\d ", enable_thinking=True)])
    assert result["reasoning_content"]
    assert (result["text"][0], result["text"][1:3].isdigit(), result["text"][3:]) == (" ", True, " ")


def test_counted_repeats_in_a_grammar_are_exact(batch):
    counts = {"[ab]{3}": {3}, "[ab]{2,4}": {2, 3, 4}, '("a"?){2,3} "b"': {1, 2, 3, 4}, "[ab]{130,131}": {130, 131}}
    counts['([ab]{2}){2} "a"{1}'] = {5}
    counts['"x" | [ab]{3} | "y"{2} "z"{4}'] = {1, 3, 6}
    counts['"x" ([ab]{3,})?'] = set(range(401)) - {0, 2, 3}
    wild = {"temperature": 100, "enable_thinking": False, "draft_kind": "none"}
    seeds = range(12)
    results = batch("qwen3", [ask("Go.", grammar=f"root ::= {body}", seed=n, **wild) for body in counts for n in seeds])
    for index, lengths in enumerate(counts.values()):
        seen = {len(result["text"]) for result in results[index * len(seeds) :][: len(seeds)]}
        assert seen <= lengths
        assert len(seen) >= min(len(lengths), 2)


def test_stop_strings_spare_the_thought_and_wait_for_min_tokens(batch):
    question, count = ask("What is 6 plus 9?"), ask("Count from 3 to 9.", stop=",", enable_thinking=False)
    free, stopped, early, late = batch(
        "qwen3", [question, question | {"stop": [" and ", "\n"]}, count, count | {"min_tokens": 6}]
    )
    assert " and " in free["reasoning_content"]
    assert (stopped["text"], stopped.get("stop_string")) == (free["text"], None)
    assert (early["text"], early["stop_string"]) == ("3", ",")
    assert late["text"].startswith("3, 4")
    assert late["stop_string"] == ","


def test_a_refusal_names_its_cause(batch):
    cases = {
        "regex: it has a ( that": {"regex": "(a"},
        "regex: it matches no text": {"regex": "[]"},
        "regex is 7": {"regex": 7},
        "at least one string": {"choice": []},
        "not valid GBNF at line 2": {"grammar": 'root ::= a\na ::= ("x"'},
        "is not GBNF": {"grammar": 'start: "x"'},
        "names tokens": {"grammar": "root ::= Token(5)"},
        "one constraint": {"regex": "a", "choice": ["a"]},
        "structured_outputs has 'yaml'": {"structured_outputs": {"yaml": "a"}},
        "not in tools": {
            "tools": [tool("f", {})],
            "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "g"}]},
        },
    }
    for words, result in zip(cases, batch("qwen3", [ask("Go.", **case) for case in cases.values()]), strict=True):
        assert words in result["error"]
