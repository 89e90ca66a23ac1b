"""A few layers at the published widths, which reach the head sizes, expert counts and vocabularies that the small
checkpoints do not. That takes a GPU and 6 GB of disk; on the CPU the same tests run on narrower models."""

import contextlib
import shutil

import pytest

pytestmark = pytest.mark.slow

CONTEXT = 1300
CANVAS = 256


def sizes(reference, **published_and_narrow):
    return {key: pair[reference.DEVICE == "cpu"] for key, pair in published_and_narrow.items()}


@contextlib.contextmanager
def altered(tensor):
    original = tensor.clone()
    yield tensor
    tensor.copy_(original)


def separate_experts(torch, model):
    """With a random router, the 8th and 9th experts are nearly tied in one row of ten, and BF16 swaps them. That would
    hide a fault in one expert. So the first dimensions of each embedding mark 8 experts at random, no branch writes to
    them, and each router reads them in an order of its own, on top of a weaker random part."""
    text = model.config.text_config
    count, root = text.num_experts, text.hidden_size**0.5
    decoder = model.model.decoder
    marks = decoder.embed_tokens.weight[:, :count]
    chosen = torch.rand_like(marks).topk(text.top_k_experts).indices
    marks.zero_().scatter_(1, chosen, ((6 + 4 * torch.rand_like(chosen, dtype=marks.dtype)) / root).bfloat16().float())
    decoder.self_conditioning.down_proj.weight[:count] = 0
    for layer in decoder.layers:
        layer.post_attention_layernorm.weight[:count] = 0
        layer.post_feedforward_layernorm.weight[:count] = 0
        layer.router.scale[:count] = 1
        layer.router.proj.weight.mul_(round(root) / 16).copy_(layer.router.proj.weight.bfloat16())
        layer.router.proj.weight[:, :count] = round(root) * torch.eye(count)[torch.randperm(count)]


@pytest.fixture(scope="module")
def diffusion_gemma(reference, batch, models, tmp_path_factory):
    transformers = reference.transformers
    text = transformers.DiffusionGemmaTextConfig(
        **sizes(
            reference,
            vocab_size=(262144, 4096),
            hidden_size=(2816, 256),
            intermediate_size=(2112, 192),
            moe_intermediate_size=(704, 64),
            num_experts=(128, 32),
            num_attention_heads=(16, 2),
            num_key_value_heads=(8, 2),
            num_global_key_value_heads=(2, 1),
        ),
        num_hidden_layers=3,
        layer_types=["full_attention", "sliding_attention", "full_attention"],
        sliding_window=1024,
        top_k_experts=8,
        use_bidirectional_attention="vision",
    )
    heads = sizes(reference, num_attention_heads=(16, 2), num_key_value_heads=(16, 2))
    vision = transformers.Gemma4VisionConfig(
        **sizes(reference, hidden_size=(1152, 144), intermediate_size=(4304, 208)),
        **heads,
        head_dim=72,
        num_hidden_layers=2,
        standardize=True,
    )
    config = transformers.DiffusionGemmaConfig(
        text_config=text, vision_config=vision, boi_token_id=12, image_token_id=13, eoi_token_id=14
    )
    model = reference.random_model(transformers.DiffusionGemmaForBlockDiffusion, config)
    separate_experts(reference.torch, model)

    folder = reference.save(model, tmp_path_factory.mktemp("wide"), models / "diffusion-gemma")
    images = [reference.random_image(640, 480)]
    prompts = [
        {"prompt_token_ids": reference.random_tokens(CONTEXT, text.vocab_size)},
        reference.chat_with_images(images),
    ]
    results = batch(folder, [request for prompt in prompts for request in reference.denoising_requests(prompt, CANVAS)])
    shutil.rmtree(folder)
    return model, images, results


def test_diffusion_gemma_beyond_its_window(reference, diffusion_gemma):
    model, _, (first, second, *_) = diffusion_gemma

    def logits(**options):
        return reference.denoising_logits(model, first, **options)

    def without_one_expert():
        with altered(model.model.decoder.layers[1].router.per_expert_scale) as scales:
            scales[-1] = 0
            return logits()

    def without_the_window():
        model.config.text_config.sliding_window = CONTEXT + 1
        try:
            return logits()
        finally:
            model.config.text_config.sliding_window = 1024

    comparison = reference.Comparison(model, [first, second], logits)
    comparison.check()
    comparison.check_sensitivity(
        {
            "no self-conditioning": lambda: logits(self_conditioning=False),
            "one expert of one layer missing": without_one_expert,
            "no window": without_the_window,
        }
    )


def test_diffusion_gemma_with_an_image(reference, diffusion_gemma):
    model, images, (*_, first, second) = diffusion_gemma
    assert first["prompt_token_ids"].count(model.config.image_token_id) == 266
    comparison = reference.Comparison(
        model, [first, second], lambda: reference.denoising_logits(model, first, images, budget=280)
    )
    comparison.check(near_tied_experts=True)  # The cells of an image mark no experts.


def check_decoding(reference, batch, model, folder, text_files):
    reference.save(model, folder, text_files)
    prompt = reference.random_tokens(CONTEXT if reference.DEVICE != "cpu" else 100, model.config.vocab_size)
    (result,) = batch(folder, [{"prompt_token_ids": prompt, "max_tokens": 64}])
    shutil.rmtree(folder)
    reference.Comparison(model, [result], lambda: reference.reply_logits(model, result)).check()


def test_qwen3_4b(reference, batch, models, tmp_path):
    config = reference.transformers.Qwen3Config(
        **sizes(
            reference,
            vocab_size=(151936, 2048),
            hidden_size=(2560, 160),
            intermediate_size=(9728, 304),
            num_attention_heads=(32, 4),
            num_key_value_heads=(8, 1),
        ),
        head_dim=128,
        num_hidden_layers=2,
        tie_word_embeddings=True,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    )
    model = reference.random_model(reference.transformers.Qwen3ForCausalLM, config)
    check_decoding(reference, batch, model, tmp_path, models / "qwen3")


def test_qwen3_5_4b(reference, batch, models, tmp_path):
    config = reference.transformers.Qwen3_5TextConfig(
        **sizes(
            reference,
            vocab_size=(248320, 2048),
            hidden_size=(2560, 160),
            intermediate_size=(9216, 288),
            num_attention_heads=(16, 4),
            num_key_value_heads=(4, 1),
            linear_num_key_heads=(16, 1),
            linear_num_value_heads=(32, 2),
        ),
        head_dim=256,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        num_hidden_layers=3,
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        tie_word_embeddings=True,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    )
    model = reference.random_model(reference.transformers.Qwen3_5ForCausalLM, config)
    check_decoding(reference, batch, model, tmp_path, models / "qwen3.5")


def test_gemma_4_e2b(reference, batch, models, tmp_path):
    """Five layers share out the published per-layer embedding of 35, since that table has over 2^31 entries."""
    config = reference.transformers.Gemma4TextConfig(
        **sizes(
            reference,
            vocab_size=(262144, 2048),
            vocab_size_per_layer_input=(262144, 2048),
            hidden_size=(1536, 192),
            hidden_size_per_layer_input=(1792, 112),
            intermediate_size=(6144, 384),
            num_attention_heads=(8, 2),
        ),
        num_key_value_heads=1,
        num_hidden_layers=5,
        layer_types=["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
    )
    model = reference.random_model(reference.transformers.Gemma4ForCausalLM, config)
    check_decoding(reference, batch, model, tmp_path, models / "gemma4")
