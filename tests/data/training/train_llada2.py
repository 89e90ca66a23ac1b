"""Trains the tiny LLaDA2 checkpoint: train_llada2.py OUT STEPS (1900, which take two minutes on one core).

It learns to fill masks and, as LLaDA2.1 does, to correct wrong tokens. So small a budget allows only a few short tasks.
"""

import json
import random
import shutil
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

TEXT_FILES = Path(__file__).parent.parent / "models" / "nemotron"
VOCAB, LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD, MLP = 1024, 3, 64, 4, 2, 32, 128
EXPERTS, GROUPS, TOP_GROUPS, TOP_K, EXPERT_SIZE, SCALE = 8, 4, 2, 2, 16, 2.5
THETA, EOS, MASK, BLOCK, BATCH = 1e3, 4, 5, 32, 8
CONFIG = {
    "architectures": ["LLaDA2MoeModelLM"], "model_type": "llada2_moe", "dtype": "bfloat16", "vocab_size": VOCAB,
    "hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD, "partial_rotary_factor": 0.5, "rope_theta": THETA, "rms_norm_eps": 1e-6, "hidden_act": "silu",
    "max_position_embeddings": 1024, "intermediate_size": MLP, "first_k_dense_replace": 1, "num_experts": EXPERTS,
    "num_experts_per_tok": TOP_K, "moe_intermediate_size": EXPERT_SIZE, "num_shared_experts": 1, "n_group": GROUPS,
    "topk_group": TOP_GROUPS, "routed_scaling_factor": SCALE, "norm_topk_prob": True, "score_function": "sigmoid",
    "use_qk_norm": True, "use_qkv_bias": False, "use_bias": False, "tie_word_embeddings": False,
    "eos_token_id": EOS, "pad_token_id": EOS, "mask_token_id": MASK,
}  # fmt: skip

NAMES = ["Ada", "Bruno", "Chen", "Dara", "Emil", "Hana"]
ANIMALS = ["fox", "owl", "crab", "bear"]
PLACES = ["Oslo", "Lima", "Cairo", "Perth"]


def exchange(rng: random.Random) -> tuple[str, str]:
    name, animal, place = rng.choice(NAMES), rng.choice(ANIMALS), rng.choice(PLACES)
    story = f"One morning {name} left {place}. At last the {animal} went home to {place} and {name} slept well."
    call = json.dumps({"name": "get_weather", "arguments": {"city": place}})
    return rng.choice(
        [
            (f"Tell a short story about {name} the {animal} in {place}.", story),
            # Here only the rest of the story tells what belongs in a hole.
            ("Tell a story.", story),
            ("Tell a story.", story),
            (f"Write JSON for {name} the {animal}.", json.dumps({"name": name, "kind": animal})),
            (f"What is the weather in {place}?", f"<tool_call>\n{call}\n</tool_call>"),
        ]
    )


def draw_batch(rng: random.Random, tokenizer: Tokenizer) -> tuple[Tensor, Tensor, Tensor]:
    """Two blocks of each conversation: its tokens, a noisy copy, and each row's weight in the loss."""
    clean = torch.full((BATCH, 2 * BLOCK), EOS)
    weight = torch.zeros(clean.shape)
    for row in range(BATCH):
        user, answer = exchange(rng)
        prompt = tokenizer.encode(f"<|im_start|>user\n{user}<|im_end|>\n<|im_start|>assistant\n").ids
        tokens = prompt + tokenizer.encode(answer).ids
        clean[row, : len(tokens)] = torch.tensor(tokens)
        weight[row, len(prompt) :] = 0.1
        weight[row, len(prompt) : len(tokens) + 1] = 1
    share = (1.25 * torch.rand(BATCH, 2)).repeat_interleave(BLOCK, 1)
    masked = (torch.rand(clean.shape) < share) & (weight > 0)
    wrong = (torch.rand(clean.shape) < 0.04) & (weight > 0)
    others = clean.flatten()[torch.randint(clean.numel(), clean.shape)]
    noisy = torch.where(wrong, others, clean).masked_fill(masked, MASK)
    return clean, noisy, weight * torch.where(masked | wrong, 1, 0.2)


def initial_weights() -> dict[str, Tensor]:
    shapes = {"word_embeddings": (VOCAB, HIDDEN), "lm_head": (VOCAB, HIDDEN), "norm": (HIDDEN,)}
    for i in range(LAYERS):
        # The experts, and the shared one after them, are trained as the slices of one MLP.
        width = (EXPERTS + 1) * EXPERT_SIZE if i else MLP
        layer = {
            "input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,),
            "attention.query_key_value": ((HEADS + 2 * KV_HEADS) * HEAD, HIDDEN),
            "attention.dense": (HIDDEN, HEADS * HEAD),
            "attention.query_layernorm": (HEAD,), "attention.key_layernorm": (HEAD,),
            "mlp.gate_proj": (width, HIDDEN), "mlp.up_proj": (width, HIDDEN), "mlp.down_proj": (HIDDEN, width),
        } | ({"mlp.gate": (EXPERTS, HIDDEN)} if i else {})  # fmt: skip
        shapes |= {f"layers.{i}.{name}": shape for name, shape in layer.items()}
    return {
        name: 0.8 + 0.4 * torch.rand(shape)
        if len(shape) == 1
        else torch.randn(shape) * (0.5 if "emb" in name else 0.05)
        for name, shape in shapes.items()
    }


def norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second, rest = x.split([HEAD // 4, HEAD // 4, HEAD // 2], -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def route(logits: Tensor, bias: Tensor) -> Tensor:
    """The weight of each expert in each row."""
    scores = logits.sigmoid()
    groups = (scores.detach() + bias).unflatten(-1, (GROUPS, -1))
    dropped = groups.topk(2).values.sum(-1).topk(GROUPS - TOP_GROUPS, largest=False).indices
    kept = groups.scatter(-2, dropped[..., None].expand(*dropped.shape, groups.shape[-1]), -torch.inf).flatten(-2)
    chosen = scores * torch.zeros_like(scores).scatter(-1, kept.topk(TOP_K).indices, 1)
    return SCALE * chosen / chosen.sum(-1, keepdim=True)


def forward(w: dict[str, Tensor], biases: Tensor, clean: Tensor, noisy: Tensor) -> Tensor:
    """The hidden states of the noisy blocks, the second of which sees the clean first one."""
    position = torch.cat([torch.arange(BLOCK), torch.arange(2 * BLOCK)])
    angles = position[:, None] * THETA ** -(torch.arange(HEAD // 4) / (HEAD // 4))
    sees = torch.tensor([[1, 0, 0], [0, 1, 0], [1, 0, 1]]).kron(torch.ones(BLOCK, BLOCK)).bool()
    x = w["word_embeddings"][torch.cat([clean[:, :BLOCK], noisy], 1)]
    for i in range(LAYERS):
        p = f"layers.{i}."
        qkv = norm(x, w[p + "input_layernorm"]) @ w[p + "attention.query_key_value"].T
        q, k, v = qkv.unflatten(-1, (-1, HEAD)).transpose(1, 2).split([HEADS, KV_HEADS, KV_HEADS], 1)
        q = rotate(norm(q, w[p + "attention.query_layernorm"]), angles)
        k = rotate(norm(k, w[p + "attention.key_layernorm"]), angles)
        attended = functional.scaled_dot_product_attention(q, k, v, sees, enable_gqa=True)
        x = x + attended.transpose(1, 2).flatten(2) @ w[p + "attention.dense"].T
        u = norm(x, w[p + "post_attention_layernorm"])
        inner = functional.silu(u @ w[p + "mlp.gate_proj"].T) * (u @ w[p + "mlp.up_proj"].T)
        if i:
            shares = functional.pad(route(u @ w[p + "mlp.gate"].T, biases[i]), (0, 1), value=1)
            inner = (inner.unflatten(-1, (-1, EXPERT_SIZE)) * shares[..., None]).flatten(-2)
        x = x + inner @ w[p + "mlp.down_proj"].T
    return norm(x[:, BLOCK:], w["norm"])


def write(out: Path, w: dict[str, Tensor], biases: Tensor) -> None:
    for i in range(1, LAYERS):
        mlp = f"layers.{i}.mlp."
        for name, axis in (("gate_proj", 0), ("up_proj", 0), ("down_proj", 1)):
            *experts, w[f"{mlp}shared_experts.{name}"] = w.pop(mlp + name).split(EXPERT_SIZE, axis)
            w |= {f"{mlp}experts.{e}.{name}": weight for e, weight in enumerate(experts)}
    tensors = {
        f"{'' if name == 'lm_head' else 'model.'}{name}.weight": v.bfloat16().contiguous() for name, v in w.items()
    }
    tensors |= {f"model.layers.{i}.mlp.gate.expert_bias": biases[i].clone() for i in range(1, LAYERS)}
    out.mkdir(parents=True, exist_ok=True)
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    (out / "config.json").write_text(json.dumps(CONFIG, indent=2, sort_keys=True) + "\n")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(TEXT_FILES / name, out)


def main(out: Path, steps: int) -> None:
    torch.manual_seed(0)
    rng, tokenizer = random.Random(0), Tokenizer.from_file(str(TEXT_FILES / "tokenizer.json"))
    w = {name: weight.requires_grad_() for name, weight in initial_weights().items()}
    biases = 0.05 * torch.randn(LAYERS, EXPERTS)
    matrices = {name for name, weight in w.items() if name.startswith("layers") and weight.ndim == 2}
    optimizers = [
        torch.optim.Muon([w[name] for name in sorted(matrices)], 0.006, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([w[name] for name in w if name not in matrices], 0.01, weight_decay=0, fused=True),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 30, 1, 2 * (1 - step / steps)))
        for optimizer in optimizers
    ]
    for step in range(steps):
        clean, noisy, weight = draw_batch(rng, tokenizer)
        rows = weight > 0
        logits = forward(w, biases, clean, noisy)[rows] @ w["lm_head"].T
        loss = functional.cross_entropy(logits, clean[rows], reduction="none") @ weight[rows] / weight.sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(w.values(), 1)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if step % (steps // 10) == 0:
            print(f"step {step}: loss {loss.item():.3f} after {time.process_time():.1f} s", flush=True)
    write(out, {name: weight.detach() for name, weight in w.items()}, biases)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
