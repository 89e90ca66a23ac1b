import json
import signal
from subprocess import PIPE, Popen

import pytest


def request(name, **options):
    return {"id": name, "messages": [{"role": "user", "content": "Tell a long story about Zoë in 東京."}], **options}


def as_lines(*requests):
    return "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in requests)


def parse(output):
    return [json.loads(line) for line in output.split("\n") if line]


def test_results_keep_their_order_at_any_parallelism(command, run):
    lengths = [40, *range(1, 8)] * 10
    lines = as_lines(*(request(number, max_tokens=length) for number, length in enumerate(lengths))).encode()
    alone, together = (parse(run(command("batch", "--parallel", count, "-"), lines).stdout) for count in (1, 2))
    assert [(result["id"], len(result["token_ids"])) for result in together] == list(enumerate(lengths))
    assert [result["text"] for result in alone] == [result["text"] for result in together]


def test_flags_are_defaults_for_every_line(command, run):
    lines = as_lines(request("a"), request("b", max_tokens=5), request("c", max_tokens=None)).encode()
    done = run(command("batch", "--max-tokens", 2, "--gen-kwargs", '{"seed": 7}', "-"), lines)
    assert [(len(result["token_ids"]), result["seed"]) for result in parse(done.stdout)] == [(2, 7), (5, 7), (2, 7)]
    assert done.stderr == ""


def test_a_default_is_passed_over_where_it_does_not_apply(command, run):
    requests = [request("a"), request("b", generation_mode="diffusion"), {"prompt": "One", "generation_mode": "ar"}]
    flags = ["--draft-kind", "ngram", "--draft-block-size", 8, "--no-enable-thinking", "--max-tokens", 2, "-"]
    done = run(command("batch", *flags, model="nemotron"), as_lines(*requests).encode())
    assert [result["stats"]["method"] for result in parse(done.stdout)] == ["ngram", "diffusion", "plain"]


@pytest.mark.parametrize("words", [["batch", "-"], ["chat"], ["serve", "--port", 0]])
def test_a_wrong_default_is_refused_at_the_start(command, run, words):
    assert "temperature is -1" in run(command(*words, "--temperature=-1"), status=2).stderr


def test_bad_lines_are_reported_and_the_others_run(command, run):
    lines = as_lines(request("range", top_p=7)).encode() + b'\n{"id": \n[1]\n"caf\xe9"\n' + b"[" * 100_000 + b"\n"
    done = run(command("batch", "-"), lines + as_lines(request("good", max_tokens=1)).encode(), status=1)
    *bad, good = parse(done.stdout)
    assert [result["id"] for result in bad] == ["range", None, None, None, None]
    assert [result["error"].split(":")[0] for result in bad] == ["line 1", "line 3", "line 4", "line 5", "line 6"]
    assert (good["id"], good["finish_reason"]) == ("good", "length")
    assert done.stderr == f"stretto: 5 of 6 requests failed; the first was {bad[0]['error']}\n"


@pytest.mark.parametrize("document", [request("a"), [request("a")]])
def test_indented_json_is_named_as_the_cause(command, run, document):
    done = run(command("batch", "-"), json.dumps(document, indent=2).encode(), status=1)
    assert "line 1: expected a JSON object on one line" in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(command, run, tmp_path, encoding, line_end):
    names = ["\u0a0d\u0d0a上 🙂", "long " * 30_000]  # The first has the bytes of line ends in UTF-16.
    text = as_lines(request(names[0])) + "\n \t\n" + as_lines(request(names[1])).rstrip()
    (tmp_path / "requests").write_bytes(text.replace("\n", line_end).encode(encoding))
    done = run(command("batch", "--max-tokens", 1, tmp_path / "requests"))
    assert [result["id"] for result in parse(done.stdout)] == names


def test_no_lines_and_no_file(command, run):
    assert run(command("batch", "-")).stdout == ""
    assert "cannot read missing.jsonl" in run(command("batch", "missing.jsonl"), status=1).stderr


def test_results_hold_no_control_characters(command, run):
    name = "\x1b[2J\x9b2J\x7f"
    output = run(command("batch", "-"), as_lines(request(name, max_tokens=1)).encode()).stdout
    assert output.rstrip("\n").isprintable()
    assert json.loads(output)["id"] == name


def test_each_line_is_answered_before_the_next_is_sent(command):
    with Popen(command("batch", "--max-tokens", 3, "-"), stdin=PIPE, stdout=PIPE, encoding="utf-8") as process:
        for name in "abc":
            print(as_lines(request(name)), end="", file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["id"] == name
    assert process.returncode == 0


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_loses_nothing_that_has_finished(command, roomy, tmp_path, stop):
    endless = request("endless", max_tokens=100_000, ignore_eos=True)
    first = request("first", max_tokens=300, ignore_eos=True)
    (tmp_path / "requests").write_text(as_lines(first, endless, request("held back", max_tokens=1)))
    line = command("batch", "--draft-kind", "none", tmp_path / "requests", model=roomy("qwen3"))
    with Popen(line, stdout=PIPE, encoding="utf-8", preexec_fn=lambda: signal.signal(stop, signal.SIG_DFL)) as process:
        output = process.stdout.readline()
        process.send_signal(stop)
        results = parse(output + process.stdout.read())
    assert [result["finish_reason"] for result in results] == ["length", "cancelled", "length"]
    assert process.returncode == -stop
