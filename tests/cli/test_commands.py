"""generate, chat, info, quantize and options through pipes."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest
from tokenizers import Tokenizer

STORY = "Tell a short story about Zoë the whale in 東京."


@pytest.fixture(scope="module")
def prompt_of(models):
    tokenizer = Tokenizer.from_file(str(models / "qwen3" / "tokenizer.json"))
    return lambda result: tokenizer.decode(result["prompt_token_ids"], skip_special_tokens=False)


@pytest.mark.parametrize(
    ("cases", "name"),
    [("autoregressive", "qwen3-04-short-story"), ("nemotron", "native-cut"), ("diffusion-gemma", "entropy-count")],
)
def test_a_pipe_gets_only_the_final_text(command, run, models, cases, name):
    lines = (models.parent / "cases" / f"{cases}.jsonl").read_text().splitlines()
    case = next(case for case in map(json.loads, lines) if case["name"] == name)
    prompt = case["request"].pop("messages")[0]["content"]
    flags = [word for key, value in case["request"].items() for word in ("--" + key.replace("_", "-"), value)]
    done = run(command("generate", "--prompt", prompt, *(f for f in flags if f is not True), model=case["model"]))

    tokens = case["expect"]["token_ids"]
    assert done.stdout == Tokenizer.from_file(str(models / case["model"] / "tokenizer.json")).decode(tokens) + "\n"
    assert re.fullmatch(rf"{len(tokens)} tokens, [\d.]+ per pass, [\d.]+ per second \(.+\)\n", done.stderr)


def test_system_and_raw(generate, prompt_of):
    assert "system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<" in prompt_of(
        generate("-p", "Hi", "--system", "Be brief.")
    )
    assert prompt_of(generate("--raw", "-p", "[a,b]", "--max-tokens", 1)) == "[a,b]"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_prompt_from_a_file_or_standard_input(generate, prompt_of, tmp_path, encoding):
    data = "Zoë\r\n\r\n東京 🙂\r\n".encode(encoding)
    (tmp_path / "my prömpt.txt").write_bytes(data)
    flags = ("--raw", "--max-tokens", 1)
    from_file = generate(*flags, "--prompt-file=~/my prömpt.txt", env={**os.environ, "HOME": str(tmp_path)})
    assert prompt_of(from_file) == prompt_of(generate(*flags, stdin=data)) == "Zoë\n\n東京 🙂"


def test_flags_override_gen_kwargs(generate):
    kwargs = json.dumps({"max_tokens": 9, "logprobs": True, "seed": 5, "stop": ["e"]})
    flags = ("--max-tokens", "3.0", "--no-logprobs", "--stop", "{}", "--stop", "[1,2]", "--temperature", ".5")
    result = generate("-p", STORY, "--gen-kwargs", kwargs, *flags)
    assert (len(result["token_ids"]), result["seed"], "logprobs" in result) == (3, 5, False)


def test_every_stop_flag_counts(generate):
    whole = generate("-p", STORY)["text"]
    assert generate("-p", STORY, "--stop", ".", "--stop", "never")["text"] == whole[: whole.index(".")]


def test_gen_kwargs_may_hold_the_input(generate):
    result = generate("--gen-kwargs", '{"prompt_token_ids": [3, 17], "max_tokens": 1}')
    assert result["prompt_token_ids"] == [3, 17]


def test_images_enter_the_prompt(generate, models):
    picture = models.parent / "activations" / "diffusion-gemma-vision.png"
    flags = ("-p", "What is this?", "--max-tokens", 1, "--max-denoising-steps", 1)
    result = generate(*flags, "--image", picture, "--image", picture, model="diffusion-gemma")
    start_of_image = Tokenizer.from_file(str(models / "diffusion-gemma" / "tokenizer.json")).token_to_id("<|image>")
    assert result["prompt_token_ids"].count(start_of_image) == 2


def test_reasoning_goes_to_standard_error_and_tool_calls_follow_the_text(command, run, scripted):
    call = '{"name": "weather", "arguments": {"city": "Lima"}}'
    model, flags = scripted(
        "qwen3", "<think>", "Let me see", "</think>", "One moment", "<tool_call>", call, "</tool_call>"
    )
    tools = json.dumps([{"type": "function", "function": {"name": "weather"}}])
    done = run(command("generate", "-p", "Hi", "--tools", tools, *flags, model=model))
    text, printed_call = done.stdout.splitlines()
    assert (text, json.loads(printed_call)) == ("One moment", json.loads(call))
    assert done.stderr.startswith("Let me see\n7 tokens")


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["-p", "Hi", "--temprature", "1"], 2, "unknown option --temprature; did you mean --temperature?"),
        (["-p", "Hi", "--max_tokens=1"], 2, "did you mean --max-tokens?"),
        (["-p", "Hi", "--temperature", "warm"], 2, "temperature"),
        (["-p", "Hi", "--top-p", "7"], 2, "top_p"),
        (["-p", "Hi", "--logit-bias", "{1:"], 2, "logit_bias is not valid JSON"),
        (["-p", "Hi", "--gen-kwargs", "[]"], 2, "--gen-kwargs takes a JSON object"),
        (["-p", "Hi", "--gen-kwargs", '{"prompt": "Ho"}'], 2, "--gen-kwargs sets prompt"),
        (["-p", "Hi", "--gen-kwargs", '{"\\u001b[2J": 1}'], 2, "[2J"),
        (["-p", "Hi", "--raw", "--system", "x"], 2, "excludes"),
        (["-p", "Hi", "--cache-memory", "4 bits"], 2, "--cache-memory takes a size"),
        (["-p", "Hi", "--threads", "-1"], 2, "--threads takes a whole number"),
        (["-p", "Hi", "--device", "tpu"], 2, "tpu"),
        (["-p", "Hi", "there"], 2, "unexpected argument 'there'"),
        (["-p", "Hi " * 50, "--max-context", "16"], 2, "16"),
        (["-p", os.fsdecode(b"caf\xe9")], 2, "the prompt is not UTF-8"),
        ([], 2, "the prompt is empty"),
        (["--prompt-file", "no\nsuch\x1b[2J"], 1, "cannot read no such␛[2J: No such file"),
        (["--prompt-file", "."], 1, "Is a directory"),
        (["-p", "Hi", "--image", __file__], 2, "test_commands.py: the image is neither"),
        (["-p", "Hi", "--image", "missing.png"], 1, "cannot read missing.png"),
    ],
)
def test_bad_input_gets_one_line(command, run, flags, status, cause):
    done = run(command("generate", *flags), status=status)
    assert done.stdout == ""
    assert re.fullmatch(r"stretto: [^\x00-\x1f]+\n", done.stderr)
    assert cause in done.stderr


def test_a_damaged_checkpoint_is_a_failure(command, run, models, tmp_path):
    folder = shutil.copytree(models / "qwen3", tmp_path / "cut")
    os.truncate(folder / "model.safetensors", 1000)
    assert "model.safetensors" in run(command("generate", "-p", "Hi", model=folder), status=1).stderr


def test_version_help_and_unknown_commands(build_dir, run):
    stretto = build_dir / "stretto"
    assert re.fullmatch(r"stretto \d+\.\d+\.\d+\n", run([stretto, "--version"]).stdout)
    assert "--max-tokens" in run([stretto, "batch", "--help"]).stdout
    assert "did you mean generate?" in run([stretto, "genrate"], status=2).stderr
    assert "--model is required" in run([stretto, "generate"], status=2).stderr
    assert "name a command" in run([stretto], status=2).stderr


@pytest.mark.parametrize("restore_signals", [True, False])
def test_a_closed_pipe_ends_quietly(command, restore_signals):
    reader, writer = os.pipe()
    os.close(reader)
    line = command("generate", "-p", STORY)
    done = subprocess.run(line, stdout=writer, stderr=subprocess.PIPE, restore_signals=restore_signals, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (-signal.SIGPIPE, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_a_failure(command):
    with open("/dev/full", "w") as full:
        done = subprocess.run(command("generate", "-p", STORY), stdout=full, stderr=subprocess.PIPE, check=False)
    assert (done.returncode, done.stderr) == (1, b"stretto: cannot write to standard output: No space left on device\n")


def test_chat_keeps_the_conversation_until_it_is_cleared(command, run, generate):
    flags = ("--max-tokens", 20, "--temperature", 3, "--seed", 1)  # Hot, so that any change of context shows.
    first = generate("-p", STORY, *flags)["text"]
    question = {"role": "user", "content": STORY}
    history = {"messages": [question, {"role": "assistant", "content": first}, question]}
    second = generate("--gen-kwargs", json.dumps(history), *flags)["text"]
    assert first != second

    lines = f"{STORY}\n{STORY}\n\n/clear\n{STORY}\n/exit\n{STORY}\n"
    assert run(command("chat", *flags), lines.encode()).stdout == f"{first}\n{second}\n{first}\n"


def test_info(build_dir, run, models):
    line = [build_dir / "stretto", "info", f"{models / 'nemotron'}/"]
    info = json.loads(run([*line, "--json"]).stdout)
    config = json.loads((models / "nemotron" / "config.json").read_text())
    assert (info["family"], info["layers"]) == (config["model_type"], config["num_hidden_layers"])
    assert "diffusion" in info["methods"]
    assert re.search(rf"^Family +{config['model_type']}$", run(line).stdout, re.MULTILINE)


def test_quantize_writes_a_model_that_loads_and_never_overwrites(build_dir, run, generate, models, tmp_path):
    line = [build_dir / "stretto", "quantize", "--model", models / "qwen3", "--quantize", "int8", "--output=~/small"]
    home = {**os.environ, "HOME": str(tmp_path)}
    run(line, env=home)
    assert generate("-p", STORY, model=tmp_path / "small")["text"] == generate("-p", STORY)["text"]
    assert "small" in run(line, env=home, status=2).stderr


def test_every_listed_option_is_a_flag(build_dir, run):
    page = run([build_dir / "stretto", "options"]).stdout
    rows = [re.split(r"(?<!\\)\|", row) for row in page.splitlines() if row.startswith("| `")]
    assert {len(row) for row in rows} == {7}
    flags = {"--" + row[1].strip(" `").replace("_", "-") for row in rows}
    assert {"--max-tokens", "--draft-kind"} <= flags
    assert flags <= set(re.findall(r"--[\w-]+", run([build_dir / "stretto", "generate", "--help-all"]).stdout))
