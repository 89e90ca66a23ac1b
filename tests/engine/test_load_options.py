"""Options that act on every request of an engine."""

STORY = [{"role": "user", "content": "Tell a long story about Chen the owl in Quito. " * 8}]


def test_lenient_warns_once_of_an_option_that_does_not_apply(cpu_batch):
    request = {"messages": STORY, "max_tokens": 8, "max_denoising_steps": 2, "seed": 1}
    penalized = request | {"presence_penalty": 1}
    clean, refused = cpu_batch("diffusion-gemma", [request, penalized], errors=True)
    assert "presence_penalty applies only to" in refused["error"]

    results = cpu_batch("diffusion-gemma", [penalized, request | {"top_p": 2}], "--lenient", errors=True)
    assert results[0]["token_ids"] == clean["token_ids"]
    assert "top_p is 2" in results[1]["error"]
    assert cpu_batch.attempt("diffusion-gemma", [penalized] * 2, "--lenient").stderr.count("presence_penalty") == 1


def test_a_salt_keeps_prefixes_apart(cpu_batch):
    salts = ["alice", "alice", "bob", None, None]
    results = cpu_batch("qwen3", [{"messages": STORY, "max_tokens": 1, "cache_salt": salt} for salt in salts])
    assert [result["stats"]["cached_tokens"] > 0 for result in results] == [False, True, False, False, True]


def test_the_prefix_cache_is_bounded_by_bytes_alone(cpu_batch):
    prompts = [{"prompt_token_ids": [300 + i % 20, 300 + i // 20] + [400] * 31, "max_tokens": 1} for i in range(300)]
    results = cpu_batch("qwen3", prompts * 2)
    assert [result["stats"]["cached_tokens"] for result in results] == [0] * 300 + [32] * 300


def test_a_text_that_cannot_fit_is_refused_by_its_length(cpu_batch):
    text = "the fox ran. " * 200_000
    for result in cpu_batch(
        "qwen3", [{"prompt": text}, {"messages": [{"role": "user", "content": text}]}], errors=True
    ):
        assert "the prompt has at least" in result["error"]
