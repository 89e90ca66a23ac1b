"""Trains the small Nemotron-Labs-Diffusion checkpoint and its draft LoRA.

train_nemotron.py OUT SECONDS (150 on an H100)
"""

import json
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
    heads,
    rand,
    rotate,
    rotation,
    write,
)
from safetensors.torch import save_file

LAYERS, HIDDEN, MLP, HEADS, KV_HEADS, HEAD, EOS, MASK, RANK, ALPHA = 4, 128, 384, 4, 2, 64, 4, 5, 128, 512
ROPE = {
    "rope_type": "yarn",
    "type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
CONFIG = {
    "architectures": ["NemotronLabsDiffusionModel"],
    "model_type": "nemotron_labs_diffusion",
    "dtype": "bfloat16",
    "vocab_size": corpus.VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 1024,
    "rope_parameters": ROPE,
    "sliding_window": None,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "mask_token_id": MASK,
    "tie_word_embeddings": False,
    "use_cache": False,
    "attention_bias": False,
    "attention_dropout": 0.0,
    "mlp_bias": False,
    "dlm_paradigm": "bidirectional",
    "block_size": 32,
    "ar_loss_weight": 1.0,
    "dlm_loss_weight": None,
}
# The bare denoiser learns these choices rotated by one, so it disagrees with the causal model on its favourite word.
# The LoRA learns them as they are. That makes the LoRA and `ar_weight` show in the results.
ROTATED = [
    "red small heavy",
    "wind rain snow",
    "sailor baker painter",
    "sang laughed rested",
    "key coin ring",
    "well late soundly",
]


def yarn_frequencies():
    def pair(turns):
        return (
            HEAD
            * math.log(ROPE["original_max_position_embeddings"] / (2 * math.pi * turns))
            / (2 * math.log(ROPE["rope_theta"]))
        )

    low, high = max(math.floor(pair(ROPE["beta_fast"])), 0), math.ceil(pair(ROPE["beta_slow"]))
    j = torch.arange(HEAD // 2, device=DEVICE)
    ramp = ((j - low) / (high - low)).clamp(0, 1)
    return (-2 * j / HEAD * math.log(ROPE["rope_theta"])).exp() * (1 - ramp + ramp / ROPE["factor"])


def forward(weights, lora, tokens, position, mask):
    """Logits of ROW clean columns followed by the blocks. The LoRA acts on the blocks only."""
    w = {k.removeprefix("encoder.").removesuffix(".weight"): v.to(DTYPE) for k, v in weights.items()}
    turn, mask = rotation(position, yarn_frequencies()), additive(mask)
    boost = 1 + ROPE["llama_4_scaling_beta"] * (position // ROPE["original_max_position_embeddings"]).log1p()
    query_turn = [t * boost[:, None, :, None].to(DTYPE) for t in turn]
    x = F.embedding(tokens, w["embed_tokens"])
    for i in range(LAYERS):
        p = f"layers.{i}."
        u = F.rms_norm(x, [HIDDEN], w[p + "input_layernorm"], 1e-5)
        q, k, v = (heads(u @ w[f"{p}self_attn.{n}_proj"].T, HEAD) for n in "qkv")
        a = attend(rotate(q, query_turn), rotate(k, turn), v, mask, HEAD**-0.5)
        x = x + a @ w[p + "self_attn.o_proj"].T
        if lora:
            down, up = (lora[f"base_model.model.encoder.{p}self_attn.o_proj.lora_{n}.weight"].to(DTYPE) for n in "AB")
            x = x + F.pad(a[:, ROW:] @ down.T @ up.T * (ALPHA / RANK), (0, 0, ROW, 0))
        u = F.rms_norm(x, [HIDDEN], w[p + "post_attention_layernorm"], 1e-5)
        x = x + (F.silu(u @ w[p + "mlp.gate_proj"].T) * (u @ w[p + "mlp.up_proj"].T)) @ w[p + "mlp.down_proj"].T
    return F.rms_norm(x, [HIDDEN], w["norm"], 1e-5) @ w["diffusion_head"].T


def main(out, seconds):
    data = dataset("chatml")
    torch.manual_seed(0)
    shapes = {
        "encoder.embed_tokens": (corpus.VOCAB, HIDDEN),
        "diffusion_head": (corpus.VOCAB, HIDDEN),
        "encoder.norm": (HIDDEN,),
    }
    for i in range(LAYERS):
        shapes |= {
            f"encoder.layers.{i}.{name}": shape
            for name, shape in {
                "input_layernorm": (HIDDEN,),
                "post_attention_layernorm": (HIDDEN,),
                "self_attn.q_proj": (HEADS * HEAD, HIDDEN),
                "self_attn.k_proj": (KV_HEADS * HEAD, HIDDEN),
                "self_attn.v_proj": (KV_HEADS * HEAD, HIDDEN),
                "self_attn.o_proj": (HIDDEN, HEADS * HEAD),
                "mlp.gate_proj": (MLP, HIDDEN),
                "mlp.up_proj": (MLP, HIDDEN),
                "mlp.down_proj": (HIDDEN, MLP),
            }.items()
        }
    weights = {
        f"{name}.weight": 0.6 + 0.8 * rand(*shape)
        if len(shape) == 1
        else torch.randn(shape, device=DEVICE) * (0.5 if "embed" in name else 0.04)
        for name, shape in shapes.items()
    }
    tok, rotated = corpus.load_tokenizer("chatml"), torch.arange(corpus.VOCAB, device=DEVICE)
    for words in ROTATED:
        ids = torch.tensor(tok.encode(" " + words).ids, device=DEVICE)
        assert len(ids) == 3
        rotated[ids] = ids.roll(1)

    def losses(lora=None):
        rows, blocks = 48 if GPU else 2, 8
        b = Batch(data, rows, blocks, 32, EOS, lambda offset: 1 + 14.0 * (offset == 0))
        target = b.target if lora else rotated[b.target]
        ratio = (rand(rows, blocks, 1) / (0.25 if lora else 0.6)).clamp_min(0.05)  # 1 or more masks the whole block
        masked = (rand(rows, blocks, 32) < ratio) & (torch.arange(32, device=DEVICE) > 0)
        tokens = torch.cat([b.tokens, target.masked_fill(masked, MASK).flatten(1)], 1)
        mask = torch.cat([F.pad(b.causal, (0, blocks * 32)), b.block_mask()], 1)
        logits = forward(weights, lora, tokens, torch.cat([b.position, b.block_position], 1), mask)
        denoise = cross_entropy(logits[:, ROW:], target, (masked & b.live) * (1 - 0.7 * b.past_end))
        return (
            [denoise] if lora else [denoise, cross_entropy(logits[:, : ROW - 1], b.tokens[:, 1:], b.is_answer[:, 1:])]
        )

    fit(weights, losses, 0.88 * seconds)
    write(
        out,
        "chatml",
        weights,
        config=CONFIG,
        generation_config={"bos_token_id": 1, "eos_token_id": EOS, "use_cache": False},
    )
    lora = {}
    for i in range(LAYERS):
        name = f"base_model.model.encoder.layers.{i}.self_attn.o_proj.lora_"
        lora[name + "A.weight"] = torch.randn(RANK, HEADS * HEAD, device=DEVICE) * 0.03
        lora[name + "B.weight"] = torch.zeros(HIDDEN, RANK, device=DEVICE)
    fit(lora, lambda: losses(lora), 0.12 * seconds, rate=0.0006)
    (folder := out / "linear_spec_lora").mkdir(exist_ok=True)
    save_file({k: v.cpu() for k, v in lora.items()}, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / "adapter_config.json").write_text(
        json.dumps(
            {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": ["o_proj"], "bias": "none"},
            indent=2,
        )
        + "\n"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
