"""Trains the tiny DiffusionGemma checkpoint: train_diffusion_gemma.py OUT SECONDS (215 on an H100).

Tensor names and shapes come from transformers' DiffusionGemmaForBlockDiffusion. The passes are written out again with
static shapes, for speed. The vision tower stays random.
"""

import copy
import math
import sys
from pathlib import Path

import corpus
import torch
import torch.nn.functional as F
from block_training import (
    DEVICE,
    DTYPE,
    GPU,
    ROW,
    Batch,
    additive,
    attend,
    cross_entropy,
    dataset,
    fit,
    rand,
    rotate,
    rotation,
    write,
)

HIDDEN, WINDOW, CANVAS, EXPERTS, EOS, END_OF_TURN = 128, 32, 64, 8, 1, 6
LAYER_TYPES = ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"]
HEAD = {"sliding_attention": 64, "full_attention": 128}
ENCODER_SCALARS, DECODER_SCALARS = [0.55, 1.2, 0.6, 1.1, 0.7], [1.15, 0.6, 1.05, 0.65, 0.9]
CONFIG = {
    "architectures": ["DiffusionGemmaForBlockDiffusion"],
    "model_type": "diffusion_gemma",
    "dtype": "bfloat16",
    "canvas_length": CANVAS,
    "boi_token_id": 12,
    "image_token_id": 13,
    "eoi_token_id": 14,
    "eos_token_id": [EOS, END_OF_TURN],
    "tie_word_embeddings": True,
    "vision_soft_tokens_per_image": 70,
    "text_config": {
        "model_type": "diffusion_gemma_text",
        "vocab_size": corpus.VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": 192,
        "num_hidden_layers": len(LAYER_TYPES),
        "layer_types": LAYER_TYPES,
        "sliding_window": WINDOW,
        "num_attention_heads": 4,
        "head_dim": 64,
        "num_key_value_heads": 2,
        "global_head_dim": 128,
        "num_global_key_value_heads": 1,
        "num_experts": EXPERTS,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 4096,
        "attention_bias": False,
        "pad_token_id": 0,
        "eos_token_id": EOS,
        "bos_token_id": 2,
        "tie_word_embeddings": True,
        "use_bidirectional_attention": "vision",
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    },
    "vision_config": {
        "model_type": "gemma4_vision",
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "position_embedding_size": 1024,
        "default_output_length": 70,
        "standardize": True,
        "use_clipped_linears": False,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    },
}
GENERATION = {
    "max_denoising_steps": 48,
    "t_min": 0.4,
    "t_max": 0.8,
    "stability_threshold": 1,
    "confidence_threshold": 0.005,
    "max_new_tokens": CANVAS,
    "eos_token_id": [EOS, END_OF_TURN],
    "pad_token_id": 0,
    "sampler_config": {"_cls_name": "EntropyBoundSamplerConfig", "entropy_bound": 0.1},
}
PROCESSOR = {
    "processor_class": "Gemma4Processor",
    "image_seq_length": 70,
    "image_processor": {
        "image_processor_type": "Gemma4ImageProcessor",
        "do_convert_rgb": True,
        "do_resize": True,
        "resample": 3,
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": False,
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "max_soft_tokens": 70,
    },
}


def initial_weights():
    from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion

    weights = {}
    for name, t in DiffusionGemmaForBlockDiffusion(DiffusionGemmaConfig(**copy.deepcopy(CONFIG))).state_dict().items():
        if name.endswith("layer_scalar"):
            scalars = DECODER_SCALARS if name.startswith("model.decoder") else ENCODER_SCALARS
            weights[name] = torch.full(t.shape, scalars[int(name.split(".")[-2])], device=DEVICE)
        elif name.startswith(("lm_head", "model.encoder.language_model")):
            continue  # tied to the decoder's
        elif t.ndim > 1 or name.endswith("std_bias"):
            spread = 2.0 if t.ndim == 1 else 0.5 if "position_embedding" in name else 0.7 * t.shape[-1] ** -0.5
            weights[name] = torch.randn(t.shape, device=DEVICE) * spread
        else:  # attention has scale 1, so the q and k norms have to supply the usual one
            size = len(t) ** -0.25 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1
            size *= (
                0.4 if name.endswith(("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")) else 1
            )
            weights[name] = (0.6 + 0.8 * rand(*t.shape)) * size * (6 if name.endswith("router.scale") else 1)
    return weights


def norm(x, weight=None):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def ffn(w, p, u):
    return (F.gelu(u @ w[p + "gate_proj"].T, approximate="tanh") * (u @ w[p + "up_proj"].T)) @ w[p + "down_proj"].T


def experts(w, p, x):
    """Runs every expert and zeroes those not chosen. Also returns how uneven their load is."""
    scores = (norm(x, w[p + "router.scale"] * HIDDEN**-0.5) @ w[p + "router.proj"].T).float()
    chosen = (scores[..., None, :] > scores[..., None]).sum(-1) < 2
    gates = scores.masked_fill(~chosen, -1e4).softmax(-1).to(DTYPE) * w[p + "router.per_expert_scale"]
    u = norm(x, w[p + "pre_feedforward_layernorm_2"])
    gate, up = (
        (u @ half.flatten(0, 1).T).unflatten(-1, (EXPERTS, -1)) for half in w[p + "experts.gate_up_proj"].chunk(2, 1)
    )
    out = (F.gelu(gate, approximate="tanh") * up * gates[..., None]).flatten(-2) @ w[
        p + "experts.down_proj"
    ].mT.flatten(0, 1)
    return out, (chosen.float().mean((0, 1)) * scores.softmax(-1).mean((0, 1))).sum() * EXPERTS / 2 - 1


def layers(w, x, turns, masks, scalars, cache=None):
    """Returns the logits, each layer's KV and the load imbalance. The decoder passes the encoder's KV as `cache`."""
    written, imbalance = [], 0
    for i, kind in enumerate(LAYER_TYPES):
        p = f"layers.{i}."
        u = norm(x, w[p + "input_layernorm"])
        q, k = ((u @ w[f"{p}self_attn.{n}_proj"].T).unflatten(-1, (-1, HEAD[kind])) for n in "qk")
        v = norm(k if kind == "full_attention" else (u @ w[p + "self_attn.v_proj"].T).view_as(k)).transpose(1, 2)
        q, k = (
            rotate(norm(t, w[f"{p}self_attn.{n}_norm"]).transpose(1, 2), turns[kind]) for t, n in ((q, "q"), (k, "k"))
        )
        written.append((k, v))
        if cache:
            k, v = torch.cat([cache[i][0], k], 2), torch.cat([cache[i][1], v], 2)
        x = x + norm(attend(q, k, v, masks[kind], 1.0) @ w[p + "self_attn.o_proj"].T, w[p + "post_attention_layernorm"])
        dense = ffn(w, p + "mlp.", norm(x, w[p + "pre_feedforward_layernorm"]))
        sparse, uneven = experts(w, p, x)
        both = norm(dense, w[p + "post_feedforward_layernorm_1"]) + norm(sparse, w[p + "post_feedforward_layernorm_2"])
        x, imbalance = (x + norm(both, w[p + "post_feedforward_layernorm"])) * scalars[i], imbalance + uneven
    return 30 * torch.tanh((norm(x, w["norm"]) @ w["embed_tokens"].T).float() / 30), written, imbalance


def rotations(position):
    j = torch.arange(64, device=DEVICE)
    return {
        "sliding_attention": rotation(position, (-j[:32] / 32 * math.log(1e4)).exp()),
        "full_attention": rotation(position, (-j / 64 * math.log(1e6)).exp() * (j < 16)),
    }


def main(out, seconds):
    data = dataset("gemma")
    torch.manual_seed(0)
    weights = initial_weights()
    trained = {
        k.removeprefix("model.decoder.").removesuffix(".weight"): v
        for k, v in weights.items()
        if k.startswith("model.decoder.") and not k.endswith("layer_scalar")
    }

    def losses():
        rows, canvases = 32 if GPU else 2, 4
        w = {k: v.to(DTYPE) for k, v in trained.items()}
        table = w["embed_tokens"] * HIDDEN**0.5
        b = Batch(
            data,
            rows,
            canvases,
            CANVAS,
            EOS,
            lambda offset: 1 + 50.0 * (offset == 0) + 40.0 * (offset == CANVAS) + 5.0 * (offset % 16 == 0),
        )
        masks = {"full_attention": additive(b.causal), "sliding_attention": additive(b.causal & (b.distance < WINDOW))}
        causal, cache, uneven = layers(w, F.embedding(b.tokens, table), rotations(b.position), masks, ENCODER_SCALARS)
        masks = {"full_attention": additive(b.block_mask()), "sliding_attention": additive(b.block_mask(WINDOW))}
        turns, shape = rotations(b.block_position), b.target.shape

        def decode(canvas, hint):
            x = norm(
                F.embedding(canvas.flatten(1), table)
                + ffn(w, "self_conditioning.", norm(hint, w["self_conditioning.pre_norm"]))
            )
            return layers(w, x, turns, masks, DECODER_SCALARS, cache)

        def noised(clean):
            return torch.where(clean, b.target, torch.randint(corpus.VOCAB, shape, device=DEVICE))

        def per_canvas():
            return rand(rows, canvases, 1)

        # A first pass without gradients plays the previous step. It sees a few rows that the second does not,
        # so its prediction is worth reading, and the rows it is sure of are carried over as the samplers would.
        share, draw = (1.3 * per_canvas() - 0.3).clamp_min(0), rand(*shape)
        conditioned = per_canvas() < 0.4 + 0.5 * (share > 0)
        with torch.no_grad():
            earlier = noised(torch.where(rand(*shape) < 0.2, rand(*shape), draw) < share * (0.5 + 0.5 * per_canvas()))
            logits = decode(earlier, torch.zeros(rows, canvases * CANVAS, HIDDEN, device=DEVICE, dtype=DTYPE))[0]
            guess = (logits.view(*shape, -1) / (0.5 + 0.3 * per_canvas()[..., None])).softmax(-1)
            sure, best = guess.max(-1)
            canvas = torch.where(
                (sure > 0.99) & (draw >= share) & conditioned & (per_canvas() < 0.6), best, noised(draw < share)
            )
        logits, _, uneven_too = decode(canvas, (guess.to(DTYPE) * conditioned[..., None]).flatten(1, 2) @ table)
        return [
            cross_entropy(logits, b.target, b.live * (1 - 0.7 * b.past_end)),
            0.2 * cross_entropy(causal[:, : ROW - 1], b.tokens[:, 1:], b.is_answer[:, 1:]),
            0.002 * (uneven + uneven_too),
        ]

    fit(trained, losses, seconds)
    write(out, "gemma", weights, config=CONFIG, generation_config=GENERATION, processor_config=PROCESSOR)
    print(sum(t.numel() for t in weights.values()), "parameters")


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
