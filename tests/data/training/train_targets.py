"""Trains a tiny target on the synthetic chat language and writes it in its family's published layout.

python train_targets.py qwen3|gemma4|qwen3.5 MODELS_DIR
"""

import argparse
import itertools
import json
import math
import random
import time
from pathlib import Path

import corpus
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

FAMILY = {"qwen3": "chatml", "qwen3.5": "chatml", "gemma4": "gemma"}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROW_TOKENS = 256
COMMON = {
    "vocab_size": corpus.VOCAB,
    "hidden_size": 128,
    "head_dim": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "attention_bias": False,
    "attention_dropout": 0.0,
    "tie_word_embeddings": True,
    "use_cache": True,
}


def tokenizer(name):
    return corpus.load_tokenizer(FAMILY[name])


def published_config(name):
    token = tokenizer(name).token_to_id
    if name == "qwen3":  # eight layers, because EAGLE-3's default ids (2, L/2, L-3) collide at six
        return {
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": "qwen3",
            **COMMON,
            "num_hidden_layers": 8,
            "intermediate_size": 320,
            "hidden_act": "silu",
            "rope_theta": 1000000,
            "rope_scaling": None,
            "sliding_window": None,
            "use_sliding_window": False,
            "max_window_layers": 8,
            "bos_token_id": token("<s>"),
            "eos_token_id": token("<|im_end|>"),
            "torch_dtype": "bfloat16",
        }
    if name == "gemma4":
        text = {
            "model_type": "gemma4_text",
            **COMMON,
            "num_hidden_layers": 6,
            "intermediate_size": 192,
            "hidden_activation": "gelu_pytorch_tanh",
            "layer_types": ["sliding_attention", "full_attention"] * 3,
            "sliding_window": 32,
            "global_head_dim": 128,
            "num_global_key_value_heads": None,
            "attention_k_eq_v": False,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 64,
            "vocab_size_per_layer_input": corpus.VOCAB,
            "enable_moe_block": False,
            "final_logit_softcapping": 30.0,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
                "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000000.0},
            },
            "pad_token_id": token("<pad>"),
            "bos_token_id": token("<bos>"),
            "eos_token_id": token("<eos>"),
            "dtype": "bfloat16",
        }
        return {
            "architectures": ["Gemma4ForConditionalGeneration"],
            "model_type": "gemma4",
            "text_config": text,
            "vision_config": None,
            "audio_config": None,
            "eos_token_id": [token("<eos>"), token("<turn|>")],
            "tie_word_embeddings": True,
            "dtype": "bfloat16",
        }
    text = {
        "model_type": "qwen3_5_text",
        **COMMON,
        "num_hidden_layers": 6,
        "intermediate_size": 256,
        "hidden_act": "silu",
        "full_attention_interval": 3,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
        "attn_output_gate": True,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [3, 3, 2],
        },
        "eos_token_id": token("<|im_end|>"),
        "dtype": "bfloat16",
    }
    return {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": text,
        "tie_word_embeddings": True,
    }


def chat_rows(name, count, seed):
    """`count` conversations cut to ROW_TOKENS, and a mask of each answer with the start of the next turn.

    Drafts run past a stop token and are still counted, so what follows one has to be learned too.
    """
    rng, tok, family = random.Random(seed), tokenizer(name), FAMILY[name]
    newline = tok.encode("\n").ids
    rows, masks = [], []
    for _ in range(count):
        row, mask = [], []
        while len(row) < ROW_TOKENS:
            prompt, answer = corpus.encode(tok, family, *corpus.sample(rng, family))
            if row:
                prompt = newline + (prompt[1:] if family == "gemma" else prompt)
            mask += [bool(row) and i < 4 for i in range(len(prompt))] + [True] * len(answer)
            row += prompt + answer
        rows.append(row[:ROW_TOKENS])
        masks.append(mask[:ROW_TOKENS])
    return torch.tensor(rows, device=DEVICE), torch.tensor(masks, device=DEVICE)


def masked_loss(logits, labels, weights):
    losses = F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), reduction="none")
    return (losses * weights.flatten()).sum() / weights.sum().clamp(min=1)


def fit(label, parameters, batch_loss, steps, seconds, rate):
    """AdamW with a cosine schedule that ends at `steps` or `seconds`, whichever comes first."""
    parameters = list(parameters)
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": 0.05},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
    start, step, progress = time.time(), 0, 0.0
    while progress < 1:
        for group in optimizer.param_groups:
            group["lr"] = rate * min(1, (step + 1) / 50) * (0.51 + 0.49 * math.cos(math.pi * progress))
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = batch_loss()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        step += 1
        progress = max(step / steps, (time.time() - start) / seconds)
        if step % 500 == 0 or progress >= 1:
            print(f"{label}: step {step}, {time.time() - start:.0f} s, loss {loss.item():.4f}", flush=True)


def signs(count):
    """A quarter are negative. On a norm's weights they cost nothing to learn, and make a misplaced norm ruinous."""
    return torch.where(torch.rand(count) < 0.25, -1.0, 1.0)


def build(name):
    config = published_config(name)
    text = json.loads(json.dumps(config.get("text_config", config)))
    text = {k: v for k, v in text.items() if not k.endswith("dtype")}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**text, initializer_range=0.05), dtype=torch.float32
    )
    with torch.no_grad():  # uneven norms and scalars, so that a missing or misplaced one changes the output
        for key, value in model.state_dict().items():
            if key.endswith("norm.weight"):
                value += torch.empty_like(value).uniform_(-0.4, 0.4)
                if name == "gemma4" and key.endswith(("q_norm.weight", "k_norm.weight")):
                    value *= len(value) ** -0.25  # Gemma's attention has no scale of its own
                if name == "gemma4" and ".post_" in key:
                    value *= 0.3
            elif key.endswith("layer_scalar"):
                value.uniform_(0.6, 1.2)
            elif key.endswith("dt_bias"):
                value.uniform_(-6, -3)  # slow decay, so that the recurrent state carries something
            elif key.endswith("conv1d.weight"):
                value.uniform_(-0.5, 0.5)
        final, offset = model.model.norm.weight, float(name == "qwen3.5")  # Qwen3.5 stores w - 1
        final.copy_((final + offset) * signs(len(final)) - offset)
    return model.to(DEVICE)


def write_model(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    save_file(
        {k: v.detach().cpu().contiguous() for k, v in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )


def save(name, model, folder):
    config, tensors = published_config(name), {}
    prefix = "model.language_model." if "text_config" in config else "model."
    for key, value in model.model.state_dict().items():
        value = value.bfloat16()
        tensors[prefix + key] = value.float() if key.endswith(("A_log", "linear_attn.norm.weight")) else value
    if name == "gemma4":  # the published files hold unused key and value weights for the layers that share a cache
        for i, part in itertools.product((4, 5), ("k_proj", "v_proj", "k_norm")):
            owner = tensors[f"{prefix}layers.{i - 2}.self_attn.{part}.weight"]
            tensors[f"{prefix}layers.{i}.self_attn.{part}.weight"] = torch.randn_like(owner) * 0.05
    write_model(folder, config, tensors)
    stop = config.get("eos_token_id") or config["text_config"]["eos_token_id"]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop}) + "\n")
    corpus.copy_tokenizer(FAMILY[name], folder)


def load(folder, dtype=torch.float32):
    """The target as transformers loads it, and its text stack."""
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not info["missing_keys"], info
    return model.eval().requires_grad_(False).to(DEVICE), getattr(model.model, "language_model", model.model)


@torch.no_grad()
def observe(model, stack, ids):
    """One pass: residual streams r_0..r_L, the normed last state z, logits, and Gemma's shared keys and values."""
    seen = {"r": []}
    hooks = [
        stack.layers[0].register_forward_pre_hook(lambda _, args: seen["r"].append(args[0].clone())),
        stack.norm.register_forward_hook(lambda _, args, out: seen.update(z=out)),
        stack.layers[-1].register_forward_pre_hook(
            lambda _, args, kw: seen.update(kv=kw.get("shared_kv_states")), with_kwargs=True
        ),
    ]
    hooks += [layer.register_forward_hook(lambda _, args, out: seen["r"].append(out.clone())) for layer in stack.layers]
    seen["logits"] = model(input_ids=ids, use_cache=False).logits
    for hook in hooks:
        hook.remove()
    return seen


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=FAMILY)
    parser.add_argument("models", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--rows", type=int, default=16000)
    parser.add_argument("--batch", type=int, default=48)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = build(args.name)
    rows, masks = chat_rows(args.name, args.rows, seed=1)

    def batch_loss():
        pick = torch.randint(len(rows), (args.batch,), device=DEVICE)
        ids = rows[pick]
        return masked_loss(model(input_ids=ids, use_cache=False).logits[:, :-1], ids[:, 1:], masks[pick][:, 1:].float())

    fit(args.name, model.parameters(), batch_loss, args.steps, args.seconds, rate=2e-3)
    save(args.name, model, args.models / args.name)
    corpus.ODDS = (1, 0, 0)
    rows, masks = chat_rows(args.name, args.batch, seed=2)
    right = observe(*load(args.models / args.name), rows)["logits"].argmax(-1)[:, :-1] == rows[:, 1:]
    accuracy = right[masks[:, 1:]].float().mean()
    print(f"{args.name}: {model.num_parameters()} parameters, held-out accuracy {accuracy:.4f}")


if __name__ == "__main__":
    main()
