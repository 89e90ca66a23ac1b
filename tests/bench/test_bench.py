"""What `stretto bench` counts and refuses. How long anything takes is not tested."""

import json
import math
import struct
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

SCRIPTS = Path(__file__).resolve().parents[2] / "bench"


@pytest.fixture(scope="module")
def bench(build_dir):
    def call(*flags, status=0):
        line = [build_dir / "stretto", "bench", "--device", "cpu", "--threads", "1", *map(str, flags)]
        done = subprocess.run(line, capture_output=True, text=True, timeout=300, check=False)
        assert done.returncode == status, done.stderr
        return done

    return call


@pytest.fixture(scope="module")
def qwen(bench, models):
    pair = ["--model", models / "qwen3", "--draft-model", models / "qwen3-dflash"]
    work = ["--context", 64, "--rows", "1,16,32", "--prefill", 40, "--requests", "1,3", "--acceptance", "0,1"]
    sections = ["--sections", "passes,prefill,speculation,methods"]
    return json.loads(bench(*pair, *work, *sections, "--tokens", 32, "--repeats", 2, "--json").stdout)


@pytest.fixture(scope="module")
def gemma(bench, models):
    flags = ["--sections", "steps", "--context", 40, "--rows", "1,8", "--repeats", 1, "--json"]
    return json.loads(bench("--model", models / "diffusion-gemma", *flags).stdout)


def test_the_floor_counts_the_matrices_and_keys_that_a_pass_reads(qwen, models):
    config = json.loads((models / "qwen3" / "config.json").read_text())
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    layer = config["hidden_size"] * (2 * queries + 2 * keys + 3 * config["intermediate_size"])
    weights = 2 * (config["num_hidden_layers"] * layer + config["vocab_size"] * config["hidden_size"])
    cache = 4 * config["num_hidden_layers"] * 2 * keys * 64
    assert [row["rows"] for row in qwen["passes"]] == [1, 16, 32]
    for row in qwen["passes"]:
        assert row["floor_ms"] * qwen["read_gb_per_second"] * 1e6 == pytest.approx(weights + cache, rel=0.01)


def test_speculation_covers_every_load_and_acceptance(qwen):
    assert [(row["requests"], row["acceptance"]) for row in qwen["speculation"]] == [(1, 0), (1, 1), (3, 0), (3, 1)]
    assert [(row["block"], row["tree_ms"] is not None) for row in qwen["rounds"]] == [(16, True), (16, False)]


def test_every_method_gives_a_reply(qwen):
    assert [row["method"] for row in qwen["methods"]] == ["plain", "ngram", "dflash"]
    assert qwen["methods"][0]["tokens_per_pass"] == 1
    assert len({row["tokens"] for row in qwen["methods"]}) == 1


def test_one_row_touches_as_many_experts_as_it_is_routed_to(gemma):
    steps = {(row["denoiser"], row["rows"]): row for row in gemma["steps"]}
    assert list(steps) == [("standard", 64), ("turbo", 64), ("compact", 1), ("compact", 8)]
    assert steps["compact", 1]["experts_mean"] == 2
    assert steps["standard", 64]["experts_mean"] > 2
    assert steps["standard", 64]["floor_ms"] > steps["compact", 1]["floor_ms"]


def test_a_shape_has_its_published_widths(bench):
    flags = ["--layers", 1, "--quantize", "int4", "--sections", "passes", "--context", 8, "--rows", 1, "--repeats", 1]
    lines = bench("--shape", "qwen3-0.6b", *flags).stdout.splitlines()
    megabytes = (151936 * 1024 + 1024 * (2 * 2048 + 2 * 1024 + 3 * 3072)) * 4.5 / 8 / 1e6
    assert lines[0] == f"qwen3-0.6b: 1 layers, {megabytes:.0f} MB of random weights"
    assert lines[4].split()[:4] == ["context", "rows", "ms", "floor"]


@pytest.mark.parametrize("name", ["awq", "block-fp8"])
def test_a_shape_can_have_a_published_format(bench, name):
    flags = ["--layers", 1, "--quantize", name, "--sections", "passes", "--context", 8, "--rows", 1, "--repeats", 1]
    result = json.loads(bench("--shape", "qwen3-0.6b", *flags, "--json").stdout)
    layer, head = 1024 * (2 * 2048 + 2 * 1024 + 3 * 3072), 151936 * 1024
    codes = (layer + head) / 2 if name == "awq" else layer + 2 * head  # FP8 leaves a tied head in BF16.
    assert codes < result["memory"][0]["weights_gb"] * 1e9 < 1.3 * codes


@pytest.mark.slow
def test_the_router_can_be_limited(bench):
    flags = ["--layers", 2, "--quantize", "int4", "--sections", "steps", "--context", 32, "--rows", 256, "--repeats", 1]
    for limit in (84, 128):
        steps = json.loads(bench("--shape", "diffusion-gemma", "--experts", limit, *flags, "--json").stdout)["steps"]
        assert steps[0]["experts_mean"] == limit


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "either a model or a shape"),
        ("--shape qwen", "unknown shape 'qwen'"),
        ("--shape qwen3-0.6b --layers 29", "has 28"),
        ("--shape qwen3-0.6b --experts 40", "no experts"),
        ("--shape diffusion-gemma --experts 129", "32 to 128"),
        ("--shape qwen3-0.6b --sections methods", "needs a model"),
        ("--shape qwen3-0.6b --sections all", "unknown section"),
        ("--shape qwen3-0.6b --rows 1,0", "rows is 0"),
        ("--shape qwen3-0.6b --acceptance nan", "acceptance is nan"),
        ("--model MODELS/qwen3 --layers 2", "only to a shape"),
        ("--model MODELS/qwen3 --quantize awq", "unknown quantization 'awq'"),
        ("--model MODELS/qwen3 --context 5000", "context of 4096"),
        ("--model MODELS/qwen3 --sections steps", "DiffusionGemma"),
        ("--model MODELS/qwen3 --sections speculation", "needs a draft model"),
        ("--model MODELS/qwen3.5 --rows 33", "at most 32"),
    ],
)
def test_a_wrong_call_is_refused(bench, models, flags, cause):
    assert cause in bench(*(word.replace("MODELS", str(models)) for word in flags.split()), status=2).stderr


def test_the_logits_are_those_behind_a_reply(build_dir, models):
    prompt = [3, 17, 200, 41]
    request = json.dumps({"prompt_token_ids": prompt, "max_tokens": 1, "temperature": 0, "logprobs": True})
    batch = [build_dir / "stretto", "batch", "--model", models / "qwen3", "--device", "cpu", "--quantize", "int4", "-"]
    reply = json.loads(subprocess.check_output(batch, input=request, text=True))
    program = [build_dir / "write_logits", models / "qwen3", "int4", "cpu"]
    data = subprocess.check_output(program, input=" ".join(map(str, prompt)).encode())
    last = struct.unpack("4096f", data)[-1024:]
    assert reply["token_ids"] == [last.index(max(last))]
    assert reply["logprobs"][0] == pytest.approx(max(last) - math.log(sum(map(math.exp, last))), abs=1e-4)


def test_saved_results_become_tables_and_a_plot(qwen, gemma, tmp_path):
    peer = {"ms": {"graph": {"passes": {"1": 7.25, "16": 8.25, "32": 9.25}, "prefill": 66.5}}}
    saved = tmp_path / "gpu.json"
    saved.write_text(json.dumps({"nemotron": qwen, "gemma": gemma, "pytorch": peer}))
    text = subprocess.check_output([sys.executable, SCRIPTS / "gpu.py", "--tables-only", "--json", saved], text=True)
    assert text.count("| --- |\n") == 6
    assert any(line.startswith("| BF16 | 64 | 16 |") and line.endswith("| 8.25 |  |") for line in text.splitlines())

    subprocess.run([sys.executable, SCRIPTS / "plot.py", saved, tmp_path / "plot.svg"], check=True)
    assert len(ElementTree.parse(tmp_path / "plot.svg").findall("{*}circle")) == 6


def test_the_summary_shows_the_figures_that_were_measured(qwen, tmp_path):
    def passes(one_row, more_rows):
        return qwen | {"passes": [{"rows": 32, "ms": more_rows}, {"rows": 1, "ms": one_row}]}

    served = [{"flags": "--quantize fp8", "clients": 1, "tokens_per_second": 1200.0}]
    served.append({"flags": "--quantize fp8 --activations fp8", "clients": 16, "tokens_per_second": 2500.0})
    saved = tmp_path / "gpu.json"
    saved.write_text(
        json.dumps({"nemotron-int4": passes(2, 4), "nemotron-awq": passes(2.5, 6), "served-gemma": served})
    )
    command = [sys.executable, SCRIPTS / "gpu.py", "--summary", "--tables-only", "--json", saved]
    rows = [line.split("|") for line in subprocess.check_output(command, text=True).splitlines()[4:-1]]
    assert [row[3].strip() for row in rows if row[3].strip()] == ["1,200", "2,500", "2.00", "1.25", "1.50"]
