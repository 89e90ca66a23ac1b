"""Whatever a release offered is still there: released.json and the tables below only ever grow."""

import dataclasses
import importlib
import inspect
import json
import subprocess
import sys

import pytest
import surface

RELEASED = json.loads(surface.RECORD.read_text())


@pytest.mark.parametrize("collect", [surface.results, surface.routes], ids=["results", "routes"])
def test_fields_statistics_routes_and_metrics(build_dir, collect):
    found = collect(build_dir)
    lost = {name: set(names) - found[name] for name, names in RELEASED[collect.__name__].items()}
    assert {name: names for name, names in lost.items() if names} == {}


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_flags(build_dir, command):
    """A flag need not be listed in --help, so each is tried. No model is named, and so nothing runs."""

    def is_known(flag):
        line = [build_dir / "stretto", command, flag]
        message = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False).stderr
        return "unknown option" not in message and "unexpected argument" not in message

    assert not is_known("--no-such-flag")
    assert not is_known("-Z")
    assert [flag for flag in RELEASED["flags"][command] if not is_known(flag)] == []


def each(context, **options):
    """One request for each value of each option, beside the options of `context`."""
    return [context | {name: value} for name, values in options.items() for value in values]


MASKED = {"generation_mode": "diffusion"}
CANVAS = {"max_denoising_steps": 1, "diffusion_max_canvas_length": 8}
TURBO = CANVAS | {"diffusion_turbo": True}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
SAMPLERS = """default native hf upstream confidence_threshold threshold fixed confidence_threshold_ref threshold_ref ref
    confidence_threshold_bound optimized threshold_bound bound cumulative_error cumulative Confidence-Threshold"""
RULES = ["entropy-bound", "entropy_bound", "confidence-threshold", "confidence"]

# fmt: off
OPTIONS = {
    ("qwen3", "qwen3-dflash"): [
        *each({}, id=[1, "a", None], gen_length=[2], stop=["a", ["a", "b"]], stop_token_ids=[[5], 5], eos_id=[4, [4]],
              ignore_eos=[True], skip_special_tokens=[False], logprobs=[True], top_logprobs=[20], draft_frames=[True],
              prefill_step_size=[3], enable_thinking=[False], chat_template_kwargs=[{"a": 1}], tools=[TOOLS],
              trust_control_tokens=[True], add_special_tokens=[False], max_soft_tokens=[70], temperature=[0, 100],
              top_k=[-1, 5], top_p=[0.5], min_p=[0.1], repetition_penalty=[1.1], presence_penalty=[-2],
              frequency_penalty=[2], logit_bias=[{"17": -100}], seed=[-1, 2**64 - 1], generation_mode=["ar"],
              draft_kind=["none", "ngram", "dflash"], draft_policy=["auto", "fixed", "adaptive"],
              draft_block_size=[1, 32], draft_tree_size=[0, 64, "auto"], draft_noise=[0, 1],
              diffusion_show_unmasking=[True], diffusion_unmasking_width=[40], diffusion_compile=[True],
              diffusion_static_cache=[True], transformers_parity=[True], head_scoring=["chunked"],
              response_format=[{"type": "text"}, {"type": "json_object"},
                               {"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}]),
        *each({"tools": TOOLS},
              tool_choice=["auto", "none", "required", {"type": "function", "function": {"name": "f"}}]),
    ],
    ("qwen3", "qwen3-eagle3"): each({}, draft_kind=["eagle3"]),
    ("qwen3.5", None): each({}, draft_kind=["mtp"]),
    ("nemotron", None): [
        *each({}, generation_mode=["ar", "linear_speculative", "linear_spec", "diffusion", "dlm"], draft_kind=["self"],
              linear_speculative=[True], draft_lora=[False], draft_threshold=[0.5], block_length=[8],
              mask_id=[json.loads((surface.MODELS / "nemotron" / "config.json").read_text())["mask_token_id"]]),
        *each(MASKED, block_length=[1024], steps=[2], max_denoising_steps=[2], sampler=SAMPLERS.split(),
              threshold=[0.5, None], max_transfer_per_step=[2], ar_weight=[0.5], eos_early_stop=[False],
              head_scoring=["full", "default", "full_logits", "project_full_logits", "chunked", "chunked_masked"]),
        *each(MASKED | {"sampler": "bound"}, min_threshold=[0.3], sampling_scaling_factor=[3], factor=[3]),
        *each(MASKED | {"sampler": "fixed"}, num_to_transfer=[2]),
    ],
    ("diffusion-gemma", None): [
        *each(CANVAS, max_tokens=[0], generation_mode=["diffusion"], diffusion_sampler=RULES, entropy_bound=[0.2],
              t_max=[0.9], t_min=[0.3], stability_threshold=[2], confidence_threshold=[0.01],
              diffusion_min_canvas_length=[4], diffusion_full_canvas=[True], diffusion_unmasking_interval=[2]),
        *each(CANVAS | {"diffusion_sampler": "confidence"}, diffusion_threshold=[0.5]),
        *each(TURBO, turbo_topk=[8], turbo_monotone=[False], turbo_no_monotone=[True], turbo_compact=[True],
              turbo_steps=[1], turbo_accept=RULES, turbo_quota=[0.5], turbo_eos_early_stop=[False], turbo_repair=[True],
              turbo_repeat_guard=[0, 2]),
        *each(TURBO | {"turbo_accept": "confidence"}, turbo_threshold=[0.5, [0.9, 0.5, 2]], turbo_window=[4]),
    ],
}
# fmt: on


@pytest.mark.parametrize(("model", "draft"), OPTIONS)
def test_options_with_their_aliases_and_values(build_dir, models, model, draft):
    requests = [surface.HELLO | {"max_tokens": 2} | options for options in OPTIONS[model, draft]]
    requests += [{"prompt": "Count", "max_tokens": 1}, {"prompt_token_ids": [300], "max_tokens": 1}]
    line = [build_dir / "stretto", "batch", "-m", models / model, "--threads", "1", "-"]
    line += ["--draft-model", models / draft] if draft else []
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    done = subprocess.run(line, input=lines, capture_output=True, text=True, check=False)
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(asked, result) for asked, result in zip(requests, results, strict=True) if "error" in result] == []


def test_python_names(build_dir, models):
    if not list((build_dir / "python" / "stretto").glob("_core*")):
        pytest.skip("the module was not built: it needs Python's headers")
    sys.path.insert(0, str(build_dir / "python"))
    stretto = importlib.import_module("stretto")

    # Programs may construct these by position, so new fields come last and have defaults.
    records = {
        "ToolCall": "name arguments",
        "DraftSpan": "text tokens settled",
        "DraftFrame": "spans step total_steps",
        "Event": "text reasoning_content tool_calls token_ids frame",
        "Result": "text reasoning_content tool_calls token_ids prompt_token_ids finish_reason seed logprobs "
        "top_logprobs stats id",
    }
    for name, fields in records.items():
        made = getattr(stretto, name)(*fields.split())
        assert [field.name for field in dataclasses.fields(made)][: len(fields.split())] == fields.split()
    assert issubclass(stretto.InvalidArgumentError, stretto.Error)
    assert issubclass(stretto.InvalidArgumentError, ValueError)
    assert issubclass(stretto.BusyError, stretto.Error)
    assert issubclass(stretto.Error, RuntimeError)
    assert isinstance(stretto.__version__, str)

    options = {"draft_model": None, "revision": None, "device": "cpu", "threads": 1, "quantize": "none"}
    options |= {"max_context": 64, "parallel": 8, "max_queue": 4, "cache_bytes": 10**8, "prefix_cache": True}
    with stretto.load(model=models / "qwen3", on_progress=lambda file, done, total: None, **options) as engine:
        assert isinstance(engine, stretto.Engine)
        assert engine.info["max_context"] == 64
        with engine.stream("Hi", max_tokens=2) as stream:
            assert isinstance(stream, stretto.Stream)
            assert all(isinstance(event, stretto.Event) for event in stream)
            assert stream.result().text == engine.generate("Hi", max_tokens=2).text
            stream.cancel()
        assert len(engine.batch(["Hi", {"prompt": "Hi"}], max_tokens=1)) == 2
        assert inspect.ismethod(engine.close)
