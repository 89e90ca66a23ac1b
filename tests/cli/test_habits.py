"""Plain arguments, short help, the download cache, chat's commands and perplexity."""

import json
import math
import os
import re

import pytest

COUNT, COUNTED = "Count from 3 to 9.", "3, 4, 5, 6, 7, 8, 9.\n"


@pytest.fixture
def stretto(build_dir, run):
    return lambda *words, **settings: run([build_dir / "stretto", *map(str, words)], **settings)


def test_the_model_and_the_prompt_are_plain_arguments(stretto, models):
    qwen3 = models / "qwen3"
    done = stretto("generate", qwen3, COUNT, "--threads", 1, "--device", "cpu")
    assert done.stdout == COUNTED
    assert re.search(r"\(CPU, prompt [\d.]+ s, ", done.stderr)
    assert stretto("generate", COUNT, "-m", qwen3, "--threads", 1).stdout == COUNTED
    assert "unexpected argument 'more'" in stretto("generate", qwen3, COUNT, "more", status=2).stderr
    assert "unexpected argument 'other'" in stretto("chat", "-m", qwen3, "other", status=2).stderr
    assert "FILE is required" in stretto("batch", qwen3, status=2).stderr
    line = json.dumps({"prompt": "Hi", "max_tokens": 1}).encode()
    assert len(json.loads(stretto("batch", qwen3, "-", stdin=line).stdout)["token_ids"]) == 1


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("run M", "use `stretto chat MODEL`"),
        ("help generate", "use `stretto --help`"),
        ("chat -hf M", "unknown option -hf; use -m"),
        ("generate M Hi -n 5", "unknown option -n; use --max-tokens"),
        ("generate M Hi -ngl 99", "unknown option -ngl; use --device"),
        ("serve M --ctx-size=512", "unknown option --ctx-size; use --max-context"),
        ("chat M --temp 0.5", "did you mean --temperature"),
        ("list -n 5", "unknown option -n; see --help"),
        ("generate M why is the sky blue", "put the prompt in quotes"),
    ],
)
def test_the_words_of_other_programs_get_advice(stretto, words, advice):
    assert advice in stretto(*words.split(), status=2).stderr


def test_bench_takes_the_model_as_a_plain_argument(stretto, models):
    done = stretto("bench", models / "qwen3", "--sections", "prefill", "--prefill", 8, "--context", 8, "--json")
    assert json.loads(done.stdout)["prefill"]


def test_piped_text_joins_a_plain_prompt_only(stretto, models):
    def prompt(*words, stdin=b""):
        done = stretto("generate", models / "qwen3", *words, "--json", "--max-tokens", 1, stdin=stdin)
        return json.loads(done.stdout)["prompt_token_ids"]

    assert prompt("Repeat:", stdin=b"river\n") == prompt("-p", "Repeat:\n\nriver")
    assert prompt("-p", "Repeat:", stdin=b"river\n") == prompt("Repeat:")


def test_help_is_short_and_help_all_is_whole(stretto):
    commands = re.findall(r"(?m)^  ([a-z]+) ", stretto("--help").stdout)
    assert {"generate", "serve", "pull", "perplexity"} <= set(commands)
    assert [command for command in commands if stretto(command, "--help").stdout.count("\n") > 70] == []
    assert "--turbo-window" not in stretto("generate", "--help").stdout
    assert "--turbo-window" in stretto("generate", "--help-all").stdout


def test_list_and_rm(stretto, tmp_path):
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    assert "No model" in stretto("list", env=env).stderr
    for name in ("models--owner--model", "models--owner--other", "datasets--owner--data"):
        (tmp_path / name / "blobs").mkdir(parents=True)
        (tmp_path / name / "blobs" / "a").write_bytes(bytes(5000))
        (tmp_path / name / "link").symlink_to("blobs/a")
    assert stretto("list", env=env).stdout.split() == ["owner/model", "5", "kB", "owner/other", "5", "kB"]

    for answer in (b"", b"n\n", b"\n"):
        assert "was kept" in stretto("rm", "owner/model", stdin=answer, status=1, env=env).stderr
    for name in ("owner/data", "..", "owner/model/blobs"):
        assert "not in the download cache" in stretto("rm", name, "--yes", status=2, env=env).stderr
    stretto("rm", "owner/model", stdin=b"Y\n", env=env)
    assert [model["name"] for model in json.loads(stretto("list", "--json", env=env).stdout)] == ["owner/other"]
    stretto("rm", "owner/other", "-y", env=env)
    assert [path.name for path in tmp_path.iterdir()] == ["datasets--owner--data"]


def test_pull_fills_the_cache_that_the_other_commands_read(stretto, models, tmp_path):
    from mock_hub import REPOSITORY, MockHub

    hub = MockHub()
    try:
        hub.push({file.name: file.read_bytes() for file in (models / "qwen3").iterdir()})
        env = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
        assert stretto("pull", REPOSITORY, env=env).stdout.startswith(str(tmp_path))
    finally:
        hub.close()
    assert stretto("generate", REPOSITORY, COUNT, env=env | {"HF_HUB_OFFLINE": "1"}).stdout == COUNTED
    assert stretto("list", env=env).stdout.startswith(REPOSITORY)


def test_chat_commands(command, run, tmp_path):
    saved = tmp_path / "chat.jsonl"
    lines = ["/help", "/system Be brief.", "/set max-tokens 3", COUNT, f"/save {saved}", "/set max_tokens", "/system"]
    done = run(command("chat"), stdin="\n".join([*lines, "/clear", COUNT]).encode())
    assert "/set NAME VALUE" in done.stderr
    short = done.stdout.splitlines()[0]
    assert done.stdout == f"{short}\n{COUNTED}"
    turns = [("system", "Be brief."), ("user", COUNT), ("assistant", short)]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert json.loads(saved.read_text()) == {"max_tokens": 3, "messages": messages}

    wrong = {"/set temprature 1": "did you mean temperature", "/set top_p 7": "top_p is 7", "/set": "expected /set"}
    for line, message in (wrong | {f"/save {saved}": "exists already"}).items():
        assert message in run(command("chat"), stdin=line.encode(), status=2).stderr


def test_chat_knows_the_spellings_of_ollama_and_refuses_a_misspelt_command(command, run):
    done = run(command("chat"), stdin=f"/?\n/set parameter max_tokens 1\n{COUNT}\n/bye\n{COUNT}".encode())
    assert ("/set NAME VALUE" in done.stderr, done.stdout) == (True, "3\n")
    assert "did you mean /system?" in run(command("chat"), stdin=b"/sytem Be brief.", status=2).stderr
    done = run(command("chat", "--max-tokens", 1), stdin=b" /sytem\n/usr is what?\n/sav/e")
    assert done.stderr.count("1 tokens") == 3


def test_chat_drops_the_oldest_turns_when_the_context_is_full(command, run):
    done = run(command("chat", "--max-context", 128), stdin=f"{COUNT}\n".encode() * 6)
    assert done.stdout == COUNTED * 6
    assert "The context is full, so the first 2 messages are dropped" in done.stderr


def test_perplexity_is_that_of_the_prompt_log_probabilities(stretto, generate, models, tmp_path):
    text = "One morning Chen left Quito with a small lantern. The road was steep and the rain did not stop."
    file = tmp_path / "text.txt"
    file.write_text(text + "\n")
    scored = generate("--raw", "-p", text, "--prompt-logprobs", 0, "--max-tokens", 0)["prompt_logprobs"][1:]
    whole = json.loads(stretto("perplexity", models / "qwen3", file, "--json").stdout)
    assert whole["tokens"] == len(scored)
    assert whole["perplexity"] == pytest.approx(math.exp(-sum(scored) / len(scored)))

    windows = math.ceil((len(scored) + 1) / 8)
    cut = stretto("perplexity", "-m", models / "qwen3", file, "--max-context", 8).stdout
    assert f"over {len(scored) + 1 - windows} tokens, in windows of 8" in cut
    assert "too short" in stretto("perplexity", models / "qwen3", "-", stdin=b"a", status=2).stderr
