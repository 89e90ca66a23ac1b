"""The language against Jinja2 as transformers sets it up, then provenance, loading and limits."""

import json
from pathlib import Path

import pytest

LINES = Path(__file__).with_name("language_cases.txt").read_text(encoding="utf-8").splitlines()
CASES = {f"line{number}": line for number, line in enumerate(LINES, 1) if line and not line.startswith("#")}
VARIABLES = {
    "text": "héllo🙂",
    "data": {"b": 1.5, "A": [{"k": None}, [], {}], "a": "x'é", "big": 2**64 - 1},
    "people": [{"name": "b", "age": 3}, {"name": "a", "age": 0}, {"name": "C"}],
}


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
def test_agrees_with_jinja(driver, reference, case):
    source = case.removeprefix("!").replace("⏎", "\n")
    expected = reference(source, variables=VARIABLES)
    assert (expected is None) == case.startswith("!")
    answer = driver(source=source, variables=VARIABLES)
    assert answer.get("text") == expected, answer


def test_any_line_ending_reads_as_a_newline(driver):
    assert driver(source="a\r\n{% if true %}\r\nb\rc{% endif %}d\r\n")["text"] == "a\nb\ncd"


def test_errors_name_the_line_and_the_cause(driver):
    assert driver(source="\n\n{{ 1 2 }}")["failed"].endswith("line 3: expected '}}', found '2'")
    assert driver(source="\n{{ a.b }}")["rejected"].endswith("line 2: 'a' is undefined")
    assert driver(source=r"{{ raise_exception('No\n\x1b[2J ' ~ 1) }}")["rejected"].endswith(": No  [2J 1")
    assert "must be an object" in driver(source="", messages=["hello"])["rejected"]


def show_marks(answer):
    text = answer["text"].encode()
    for begin, end in reversed(answer["untrusted"]):
        text = text[:begin] + "«".encode() + text[begin:end] + "»".encode() + text[end:]
    return text.decode()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("<{{ u }}{{ u }}>", "<« a,é\n a,é\n»>"),
        ("{{ ('[' + u ~ ']')[:3] }} {{ ('[' + u)[::-1] }}", "[« a» «\né,a »["),
        ("{{ (' ' + u + 'x ') | trim }}", "«a,é\n»x"),
        ("{{ u.strip().split(',') | join('+') }}", "«a»+«é»"),
        ("{{ u | trim | replace(',', '+') }} {{ 'x.y'.replace('.', u[1]) }}", "«a»+«é» x«a»y"),
        ("{{ ('x' + u) | upper }}", "X« A,É\n»"),
        ("{{ [u, 'x'] | tojson(true) }} {{ [u] }}", '["« a,\\u00e9\\n»", "x"] [\'« a,é\\n»\']'),
        ("{{ messages[0].extra | tojson }}", '{"«key»": ["«value»", 1]}'),
        ("{% macro m(x) %}({{ x[1] }}){% endmacro %}{% set b %}{{ m(u) }}!{% endset %}{{ b * 2 }}", "(«a»)!(«a»)!"),
        ("{{ '<%s>' % u[1] }} {{ '<{}>'.format(u[1]) }} {{ (u[1] + '%d') % 1 }}", "<«a»> <«a»> «a»1"),
        ("{{ u[1] == 'a' }} {{ {'a': 'found'}[u[1]] }} {{ {u[1]: 'found'}.a }}", "True found found"),
    ],
)
def test_marks_follow_the_bytes(driver, source, expected):
    messages = [{"role": "user", "content": " a,é\n", "extra": {"key": ["value", 1]}}]
    assert show_marks(driver(source="{% set u = messages[0].content %}" + source, messages=messages)) == expected


def test_which_roles_are_trusted(driver):
    roles = ["system", "developer", "assistant", "user", "tool", "x<|y|>", None]
    source = "{% for m in messages %}{{ m.role }}:{{ m.content }} {% endfor %}"
    answer = driver(source=source, messages=[{"role": role, "content": "a"} for role in roles])
    assert show_marks(answer) == "system:a developer:a assistant:a user:«a» tool:«a» «x<|y|>»:«a» :«a» "


def test_finds_the_template_in_each_place(driver, tmp_path):
    def render(name, content, **request):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
        answer = driver(folder=str(tmp_path), **request)
        return answer and answer.get("text", answer)

    config = {"bos_token": {"content": "<s>"}, "pad_token": None, "extra_special_tokens": {"image_token": "<i>"}}
    tokens = "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ image_token }}"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    assert render("special_tokens_map.json", {"bos_token": "old", "eos_token": "</s>"}) is None
    assert render("tokenizer_config.json", config) is None
    assert "not valid JSON" in render("tokenizer_config.json", "{")["failed"]
    assert "'default'" in render("tokenizer_config.json", {"chat_template": named[:1]})["failed"]
    assert render("tokenizer_config.json", {"chat_template": named}) == "plain"
    assert render("tokenizer_config.json", {"chat_template": named}, tools=[{}]) == "tools"
    assert render("tokenizer_config.json", config | {"chat_template": tokens}) == "<s></s><i>"
    assert render("chat_template.json", {"chat_template": "json {{ bos_token }}"}) == "json <s>"
    assert render("chat_template.jinja", "\ufeffjinja {{ bos_token }}\r\n") == "jinja <s>"


def repeated(times, start, step, then=""):
    loop = f"{{% for i in range({times}) %}}{{% set ns.x = {step} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(x={start}) %}}{loop}{then}"


HOSTILE = {
    "brackets": ("{{ " + "[" * 100_000 + " }}", "nested deeper"),
    "signs": ("{{ " + "-" * 100_000 + "1 }}", "nested deeper"),
    "negations": ("{{ " + "not " * 100_000 + "1 }}", "nested deeper"),
    "blocks": ("{% if 1 %}" * 10_000, "nested deeper"),
    "targets": ("{% set " + "(" * 100_000 + " %}", "nested deeper"),
    "chain": ("{{ 1" + "+1" * 100_000 + " }}", "chains more"),
    "source": ("a" * 2_000_000, "longer than the limit"),
    "recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nest deeper"),
    "recursive loop": ("{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}", "nest deeper"),
    "recursive filter": ("{{ 'a' | map(*['map'] * 999) }}", "nest deeper"),
    "arguments": ("{{ ''.format(*range(2000)) }}", "1000 arguments"),
    "deep value": (repeated(100_000, "[]", "[ns.x]", "{{ ns.x | tojson }}"), "nest deeper"),
    "deep comparison": (repeated(100_000, "[]", "[ns.x]", "{{ ns.x == ns.x[0] }}"), "nest deeper"),
    "range": ("{{ range(10 ** 9) | sum }}", "range is longer"),
    "integer": ("{{ 9 ** 9 ** 9 }}", "64 bits"),
    "doubled string": (repeated(99, "'a'", "ns.x + ns.x"), "string or the output is longer"),
    "doubled list": (repeated(99, "[1]", "ns.x + ns.x"), "limit of"),
    "output": ("{% set s = 'a' * 9999 %}{% for i in range(99999) %}{{ s }}{% endfor %}", "output is longer"),
    "memory": (repeated(99_999, "'a' * 999999", "'b' + ns.x"), "more memory"),
    "steps": ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "steps"),
    "shared value": (repeated(99, "[]", "[ns.x, ns.x]", "{{ ns.x == ns.x }}"), "steps"),
}


@pytest.mark.parametrize(("source", "cause"), HOSTILE.values(), ids=HOSTILE.keys())
def test_refuses_what_is_past_a_limit(driver, source, cause):
    answer = driver(source=source)
    assert cause in answer.get("rejected", answer.get("failed", ""))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (repeated(100_000, "''", "ns.x + 'abcde' ~ '12345'", "{{ ns.x | length }}"), "1000000"),
        (repeated(100_000, "[]", "ns.x + [i]", "{{ ns.x | sum }}"), "4999950000"),
        ("{{ range(100000) | map('string') | unique | sort | length }}", "100000"),
        ("{{ 'a' * 500000 + 'b' in 'a' * 1000000 }}", "False"),
        ("{% set ns = namespace() %}{% set ns.me = [ns] %}{{ ns.me[0].me[0] == ns }}", "True"),
    ],
    ids=["string", "list", "dictionary", "search", "cycle"],
)
def test_large_and_cyclic_values_stay_within_the_limits(driver, source, expected):
    assert driver(source=source)["text"] == expected
