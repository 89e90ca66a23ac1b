"""Fine-tunes as people save them, with files that disagree."""

import json

import numpy as np
import pytest

COUNT = {"messages": [{"role": "user", "content": "Count from 3 to 9."}], "max_tokens": 40, "logprobs": True}
COUNTED = "3, 4, 5, 6, 7, 8, 9."
EMBEDDING = "model.embed_tokens.weight"


def edit(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


@pytest.fixture
def with_generation_config(copy):
    def write(name="qwen3", **keys):
        folder = copy(name).write()
        edit(folder / "generation_config.json", **keys)
        return folder

    return write


@pytest.fixture
def ask(stretto):
    """The results for COUNT with each set of options, and the warnings."""

    def run(folder, *options, flags=()):
        done = stretto("batch", "-m", folder, *flags, "-", requests=[COUNT | more for more in options or [{}]])
        assert done.returncode == 0, done.stderr + done.stdout
        warnings = [line for line in done.stderr.splitlines() if "warning" in line]
        return [json.loads(line) for line in done.stdout.splitlines()], warnings

    return run


@pytest.mark.parametrize("right", ["config", "generation_config", "tokenizer_config", "chat_template", None])
def test_one_file_that_names_the_end_token_is_enough(copy, ask, right):
    folder = copy("qwen3").write()
    for name in {"config", "generation_config"} - {right}:
        edit(folder / f"{name}.json", eos_token_id=2)
    if right != "tokenizer_config":
        edit(folder / "tokenizer_config.json", eos_token="</s>")
    if right != "chat_template":
        template = folder / "chat_template.jinja"
        template.write_text("{% if messages[-1].role == 'user' %}" + template.read_text() + "{% endif %}")
    [result], _ = ask(folder)
    assert ((result["finish_reason"], result["text"]) == ("stop", COUNTED)) == (right is not None)


def test_an_ordinary_token_left_in_the_config_ends_nothing(copy, models, ask):
    [usual], _ = ask(models / "qwen3")
    [result], _ = ask(copy("qwen3").set({"eos_token_id": usual["token_ids"][1]}).write())
    assert result["text"] == COUNTED


@pytest.mark.parametrize("flags", [[], ["--quantize", "fp8"], ["--quantize", "int4"]], ids=["bf16", "fp8", "int4"])
def test_a_stored_head_is_used_if_it_differs(copy, models, ask, flags):
    [usual], _ = ask(models / "qwen3", flags=flags)
    same = copy("qwen3")
    same.tensors["lm_head.weight"] = same.tensors[EMBEDDING]
    [result], warnings = ask(same.write(), flags=flags)
    assert (result["token_ids"], warnings) == (usual["token_ids"], [])

    trained, swapped = copy("qwen3"), [usual["token_ids"][0], 300]
    head = trained.tensors["lm_head.weight"] = trained.tensors[EMBEDDING].copy()
    head[swapped] = head[swapped[::-1]]
    [result], [warning] = ask(trained.write(), flags=flags)
    assert result["token_ids"][0] == 300
    assert "lm_head" in warning


def test_a_file_that_keeps_the_head_of_a_tied_pair(copy, ask):
    [usual], _ = ask(copy("qwen3").write())
    [result], _ = ask(copy("qwen3").rename(EMBEDDING, "lm_head.weight").write())
    assert result["logprobs"] == usual["logprobs"]


@pytest.mark.parametrize("more", [{}, {"repetition_penalty": 1.01}, {"draft_kind": "ngram"}, {"temperature": 0.7}])
def test_suppressed_tokens(with_generation_config, models, ask, more):
    more = more | {"seed": 1}
    [usual], _ = ask(models / "qwen3", more)
    first, comma = usual["token_ids"][:2]
    assert usual["token_ids"].count(comma) > 1

    [banned], _ = ask(models / "qwen3", more | {"logit_bias": {comma: -1e4}})
    folder = with_generation_config(suppress_tokens=[comma, 99999])
    results, _ = ask(folder, more, more | {"logit_bias": {comma: 100}})
    assert [result["token_ids"] for result in results] == [banned["token_ids"]] * 2

    assert ask(with_generation_config(begin_suppress_tokens=[comma]), more)[0][0]["token_ids"] == usual["token_ids"]
    [result], _ = ask(with_generation_config(begin_suppress_tokens=[first]), more)
    assert result["token_ids"][0] != first


def test_suppressed_tokens_in_diffusion(with_generation_config, models, ask):
    diffusion = {"generation_mode": "diffusion"}
    first, comma = ask(models / "nemotron", diffusion)[0][0]["token_ids"][:2]
    [result], _ = ask(
        with_generation_config("nemotron", suppress_tokens=[comma], begin_suppress_tokens=[first]), diffusion
    )
    assert result["token_ids"][0] != first
    assert comma not in result["token_ids"]


@pytest.mark.parametrize("stop", [", 6", ["never", ", 6"]])
def test_stop_strings_count_besides_a_requests_own(with_generation_config, ask, stop):
    results, _ = ask(
        with_generation_config(stop_strings=stop), {}, {"stop": "8"}, {"stop": ", 5"}, {"ignore_eos": True}
    )
    assert [result["text"] for result in results[:3]] == ["3, 4, 5", "3, 4, 5", "3, 4"]
    assert results[3]["text"].startswith(COUNTED)


def test_one_warning_names_the_keys_that_are_not_applied(with_generation_config, ask):
    neutral = {"num_beams": 1, "typical_p": 1.0, "bad_words_ids": None, "token_healing": False, "use_cache": True}
    assert ask(with_generation_config(**neutral))[1] == []
    _, [warning] = ask(with_generation_config(**neutral, no_repeat_ngram_size=3, forced_eos_token_id=0), {}, {})
    assert warning.endswith("does not apply forced_eos_token_id, no_repeat_ngram_size")


YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    ("changes", "context"),
    [
        ({}, 80),
        ({"rope_parameters": YARN | {"original_max_position_embeddings": 64}}, 256),
        ({"rope_parameters": YARN}, 320),
        ({"rope_parameters": {"rope_type": "default"}, "rope_scaling": YARN}, 320),
        ({"rope_parameters": YARN | {"factor": 0.25}}, 80),
    ],
)
def test_yarn_extends_the_context(copy, ask, refusal, changes, context):
    folder = copy("qwen3").set(changes | {"max_position_embeddings": 80}).write()
    [result], _ = ask(folder, {"max_tokens": 1000, "ignore_eos": True}, flags=["--max-context", str(context)])
    assert len(result["prompt_token_ids"] + result["token_ids"]) == context
    assert str(context) in refusal("generate", "-m", folder, "-p", "Hi", "--max-context", str(context + 1))


def test_rope_scaling_added_beside_rope_parameters_is_applied(copy, ask):
    plain = {"rope_type": "default", "rope_theta": 5e5}
    added = copy("qwen3").set({"rope_parameters": plain, "rope_scaling": YARN})
    merged = copy("qwen3").set({"rope_parameters": plain | YARN})
    np.testing.assert_array_equal(*(ask(checkpoint.write())[0][0]["logprobs"] for checkpoint in (added, merged)))


def test_two_values_of_rope_theta_get_a_warning(copy, ask):
    changes = {"rope_parameters": {"rope_theta": 5e5}, "rope_theta": 5e5}
    [agreed], warnings = ask(copy("qwen3").set(changes).write())
    [result], [warning] = ask(copy("qwen3").set(changes | {"rope_theta": 1e4}).write())
    assert (result["logprobs"], warnings) == (agreed["logprobs"], [])
    assert "rope_theta 10000" in warning
