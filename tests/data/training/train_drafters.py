"""Trains a tiny drafter against a target from train_targets.py and writes it in its published layout.

    python train_drafters.py qwen3-dflash|qwen3-eagle3|gemma4-dflash|gemma4-assistant|qwen3.5-mtp MODELS_DIR

A drafter sees only a few conversations, many times over. That leaves it confident but often wrong, in ways that
depend on its exact inputs, so a mistake in an implementation moves the acceptance counts.
"""

import argparse
import json
import shutil
from pathlib import Path

import corpus
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from train_targets import DEVICE, ROW_TOKENS, chat_rows, fit, load, masked_loss, observe, signs, tokenizer, write_model

H, HEAD = 128, 64
POSITIONS = torch.arange(ROW_TOKENS, device=DEVICE)
CAUSAL = POSITIONS[None] <= POSITIONS[:, None]
UNROLL = 4


def rope(x, positions, theta, share=1.0):
    """Rotates pair (j, j + d/2) of x [B, heads, T, d], for the first `share` of the pairs."""
    half = x.shape[-1] // 2
    j = torch.arange(half, device=DEVICE)
    angle = positions[..., None, :, None] * (theta ** (-j / half) * (j < share * half))
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin()], -1)


def attend(q, k, v, mask, scale=None):
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1).to(q.dtype) for t in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2).flatten(2)


def ahead(x, steps):
    return torch.cat([x[:, steps:], torch.zeros_like(x[:, :steps])], 1)


class Drafter:
    """Weights live in one dictionary under their names on disk, and are made on first use."""

    eps = 1e-6

    def __init__(self, target, config, embedding, ids, mask):
        self.target, self.target_config, self.embedding, self.weights = target, config, embedding, {}

    def weight(self, name, make):
        if name not in self.weights:
            self.weights[name] = make().to(DEVICE).requires_grad_()
        return self.weights[name]

    def linear(self, name, x, width):
        return F.linear(
            x, self.weight(name + ".weight", lambda: torch.randn(width, x.shape[-1]) * 0.7 * x.shape[-1] ** -0.5)
        )

    def norm(self, name, x, size=1.0):
        weight = self.weight(
            name + ".weight", lambda: torch.empty(x.shape[-1]).uniform_(0.4, 1.6) * signs(x.shape[-1]) * size
        )
        return F.rms_norm(x.float(), x.shape[-1:], eps=self.eps) * weight

    def heads(self, name, x, count, width=HEAD):
        return self.linear(name, x, count * width).unflatten(-1, (count, width)).transpose(1, 2)

    def mlp(self, prefix, x, width, gate=F.silu):
        inner = gate(self.linear(prefix + "mlp.gate_proj", x, width)) * self.linear(prefix + "mlp.up_proj", x, width)
        return self.linear(prefix + "mlp.down_proj", inner, x.shape[-1])

    def tensors(self):
        return {name: value.detach().bfloat16() for name, value in self.weights.items()}


class DFlash(Drafter):
    ANCHORS = 24

    def __init__(self, *args):
        super().__init__(*args)
        gemma = self.target == "gemma4"
        self.scale = H**0.5 if gemma else 1.0
        self.config = {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "dtype": "bfloat16",
            "vocab_size": corpus.VOCAB,
            "hidden_size": H,
            "intermediate_size": 256,
            "hidden_act": "silu",
            "num_hidden_layers": 2,
            "head_dim": HEAD,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "attention_bias": False,
            "attention_dropout": 0.0,
            "rms_norm_eps": self.eps,
            "rope_theta": 5000,
            "rope_scaling": None,
            "max_position_embeddings": 4096,
            "tie_word_embeddings": True,
            "block_size": 8 if gemma else 16,
            "num_target_layers": self.target_config["num_hidden_layers"],
            "layer_types": ["sliding_attention" if gemma else "full_attention", "full_attention"],
            "sliding_window": 24 if gemma else None,
            "use_sliding_window": gemma,
            "dflash_config": {
                "mask_token_id": tokenizer(self.target).token_to_id("<mask>" if gemma else "<|mask|>"),
                "target_layer_ids": [0, 2, 4] if gemma else [1, 3, 6],
            },
        }
        if gemma:
            self.config.update(final_logit_softcapping=30.0, is_causal=False)

    def features(self, seen):
        return [torch.cat([seen["r"][i + 1] for i in self.config["dflash_config"]["target_layer_ids"]], -1)]

    def predict(self, ids, mask, features):
        """Logits, labels and a validity mask, each [B, anchors, drafts]."""
        config, n = self.config, self.config["block_size"]
        anchors = (torch.rand(len(ids), ROW_TOKENS - n, device=DEVICE) + mask[:, :-n]).topk(self.ANCHORS).indices
        slots = torch.arange(n, device=DEVICE).repeat(self.ANCHORS)
        block = torch.arange(self.ANCHORS, device=DEVICE).repeat_interleave(n)
        start = anchors[:, block]
        at = start + slots
        labels, valid = ids.gather(1, at), mask.gather(1, at)
        x = self.embedding[torch.where(slots == 0, labels, config["dflash_config"]["mask_token_id"])] * self.scale
        context = self.norm("hidden_norm", self.linear("fc", features, H))
        key_at = torch.cat([POSITIONS.expand(len(ids), -1), at], 1)
        own = (block[:, None] == block).expand(len(ids), -1, -1)
        for i, kind in enumerate(config["layer_types"]):
            p, age = f"layers.{i}.", start[..., None] - POSITIONS
            visible = (age > 0) & (age < (config["sliding_window"] if kind == "sliding_attention" else ROW_TOKENS))
            y = self.norm(p + "input_layernorm", x)
            both = torch.cat([context, y], 1)
            q = rope(
                self.norm(p + "self_attn.q_norm", self.heads(p + "self_attn.q_proj", y, 4)), at, config["rope_theta"]
            )
            k = rope(
                self.norm(p + "self_attn.k_norm", self.heads(p + "self_attn.k_proj", both, 2)),
                key_at,
                config["rope_theta"],
            )
            mixed = attend(q, k, self.heads(p + "self_attn.v_proj", both, 2), torch.cat([visible, own], -1)[:, None])
            x = x + self.linear(p + "self_attn.o_proj", mixed, H)
            x = x + self.mlp(p, self.norm(p + "post_attention_layernorm", x), config["intermediate_size"])
        logits = F.linear(self.norm("norm", x), self.embedding)
        if cap := config.get("final_logit_softcapping"):
            logits = cap * torch.tanh(logits / cap)
        return [t.unflatten(1, (self.ANCHORS, n))[:, :, 1:] for t in (logits, labels, valid)]

    def save(self, models, out):
        write_model(out / f"{self.target}-dflash", self.config, self.tensors())


class Chain(Drafter):
    """A drafter that steps token by token. Row i starts from token i+1 and the target's state at i."""

    def unrolled(self, q, k, v):
        """Row i sees the first step's keys up to i, and its own from each later step."""
        self.keys.append(k)
        self.values.append(v)
        own = POSITIONS[None] == POSITIONS[:, None]
        return attend(
            q, torch.cat(self.keys, 2), torch.cat(self.values, 2), torch.cat([CAUSAL] + [own] * (len(self.keys) - 1), 1)
        )

    def predict(self, ids, mask, state, *extra):
        self.keys, self.values, steps = [], [], []
        for k in range(UNROLL):
            labels, valid = ahead(ids, k + 2), ahead(mask, k + 2)
            logits, state = self.step(k, self.embedding[ahead(ids, k + 1)], state, labels, valid, *extra)
            steps.append((logits, labels, valid))
        return [torch.stack(t, 2) for t in zip(*steps, strict=True)]


class Eagle3(Chain):
    eps, THETA, DRAFT_VOCAB, WIDTH = 1e-5, 2000.0, 192, 384

    def __init__(self, target, config, embedding, ids, mask):
        super().__init__(target, config, embedding, ids, mask)
        self.members = ids[mask].bincount(minlength=corpus.VOCAB).topk(self.DRAFT_VOCAB).indices.sort().values
        self.t2d = torch.zeros(corpus.VOCAB, dtype=torch.bool, device=DEVICE).index_fill(0, self.members, True)
        layers = config["num_hidden_layers"]
        self.layer_ids = [2, layers // 2, layers - 3]

    def features(self, seen):
        return [torch.cat([seen["r"][i] for i in self.layer_ids], -1)]

    def step(self, k, embedded, u, labels, valid):
        p = "midlayer."
        if k == 0:
            u = self.linear("fc", u, H)
        y = torch.cat([self.norm(p + "input_layernorm", embedded), self.norm(p + "hidden_norm", u)], -1)
        q, key = (
            rope(self.heads(p + f"self_attn.{n}_proj", y, c), POSITIONS + k, self.THETA)
            for n, c in (("q", 2), ("k", 1))
        )
        u = u + self.linear(p + "self_attn.o_proj", self.unrolled(q, key, self.heads(p + "self_attn.v_proj", y, 1)), H)
        u = u + self.mlp(p, self.norm(p + "post_attention_layernorm", u), self.WIDTH)
        logits = self.linear("lm_head", self.norm("norm", u), self.DRAFT_VOCAB)
        # A label outside the draft vocabulary meets a constant, so it is never drafted.
        return logits.new_full((*labels.shape, corpus.VOCAB), -30.0).index_copy(-1, self.members, logits), u

    def save(self, models, out):
        layer = {
            "model_type": "llama",
            "vocab_size": corpus.VOCAB,
            "hidden_size": H,
            "intermediate_size": self.WIDTH,
            "hidden_act": "silu",
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": HEAD,
            "attention_bias": False,
            "rms_norm_eps": self.eps,
            "rope_theta": self.THETA,
            "rope_scaling": None,
            "max_position_embeddings": 4096,
            "tie_word_embeddings": False,
        }
        flat = {**layer, "architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": self.DRAFT_VOCAB}
        maps = {"d2t": self.members.cpu() - torch.arange(self.DRAFT_VOCAB), "t2d": self.t2d.cpu()}
        # Rounded to values that bf16 and fp16 both hold, so that all three folders carry the same numbers.
        weights = {name: value.half().bfloat16().cpu() for name, value in self.tensors().items()}
        write_model(out / "qwen3-eagle3", {**flat, "torch_dtype": "bfloat16"}, {**weights, **maps})

        folder = out / "qwen3-eagle3-bin"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(
            json.dumps({**flat, "torch_dtype": "float16"}, indent=2, sort_keys=True) + "\n"
        )
        state = torch.nn.Module().state_dict()  # an OrderedDict with _metadata, as a real module saves it
        state.update({**maps, **{name: value.half() for name, value in weights.items()}})
        torch.save(state, folder / "pytorch_model.bin")

        nested = {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "torch_dtype": "bfloat16",
            "transformer_layer_config": layer,
            "draft_vocab_size": self.DRAFT_VOCAB,
            "target_hidden_size": None,
            "norm_before_residual": False,
            "eagle_aux_hidden_state_layer_ids": self.layer_ids,
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [
                    {
                        "proposal_type": "greedy",
                        "speculative_tokens": 3,
                        "verifier_accept_k": 1,
                        "accept_tolerance": 0.0,
                    }
                ],
                "verifier": {"name_or_path": "qwen3", "architectures": ["Qwen3ForCausalLM"]},
            },
        }
        renamed = {name.replace("midlayer.", "layers.0."): value for name, value in weights.items()}
        write_model(
            out / "qwen3-eagle3-speculators",
            nested,
            {**renamed, **maps, "embed_tokens.weight": self.embedding.bfloat16()},
        )


class Assistant(Chain):
    E, CENTROIDS, TOP = 64, 64, 4
    KINDS = ("sliding_attention",) * 3 + ("full_attention",)
    SCALARS = (0.875, 1.125, 0.625, 0.75)

    def __init__(self, target, config, embedding, ids, mask):
        super().__init__(target, config, embedding, ids, mask)
        self.by_frequency = ids[mask].bincount(minlength=corpus.VOCAB).argsort(descending=True, stable=True)
        self.ordering = torch.randperm(corpus.VOCAB).to(DEVICE)
        self.cluster = self.ordering.argsort() // (corpus.VOCAB // self.CENTROIDS)

    def features(self, seen):
        return [seen["z"], *seen["kv"]["sliding_attention"], *seen["kv"]["full_attention"]]

    def step(self, k, embedded, u, labels, valid, *kv):
        x = self.linear("pre_projection", torch.cat([embedded * H**0.5, u.float()], -1), self.E)
        for i, kind in enumerate(self.KINDS):
            p, sliding = f"model.layers.{i}.", kind == "sliding_attention"
            keys, values = kv[:2] if sliding else kv[2:]
            width, turn = keys.shape[-1], self.target_config["rope_parameters"][kind]
            q = self.heads(p + "self_attn.q_proj", self.norm(p + "input_layernorm", x), 4, width)
            q = self.norm(p + "self_attn.q_norm", q, width**-0.25)
            q = rope(q, POSITIONS, turn["rope_theta"], turn.get("partial_rotary_factor", 1.0))
            visible = CAUSAL.triu(1 - self.target_config["sliding_window"]) if sliding else CAUSAL
            y = self.linear(p + "self_attn.o_proj", attend(q, keys, values, visible, 1.0), self.E)
            x = x + self.norm(p + "post_attention_layernorm", y, 0.5)
            y = self.mlp(p, self.norm(p + "pre_feedforward_layernorm", x), 192, lambda t: F.gelu(t, approximate="tanh"))
            x = (x + self.norm(p + "post_feedforward_layernorm", y, 0.5)) * self.SCALARS[i]
        x = self.norm("model.norm", x)
        scores = self.linear("masked_embedding.centroids", x, self.CENTROIDS)
        self.extra_loss = masked_loss(scores, self.cluster[labels], valid.float()) / UNROLL + (
            self.extra_loss if k else 0
        )
        chosen = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, scores.topk(self.TOP).indices, True)
        if torch.is_grad_enabled():
            chosen = chosen.scatter(-1, self.cluster[labels][..., None], True)
        logits = self.linear("model.embed_tokens", x, corpus.VOCAB).masked_fill(~chosen[..., self.cluster], -1e4)
        return logits, self.linear("post_projection", x, H)

    def save(self, models, out):
        # Unused tokens become louder twins of common ones. Only the choice of centroids keeps them from being drafted.
        head, common = self.weights["model.embed_tokens.weight"].data, self.by_frequency[10:160:6]
        head[self.by_frequency[-len(common) :]] = 1.25 * head[common]
        text = {
            **self.target_config,
            "hidden_size": self.E,
            "intermediate_size": 192,
            "num_hidden_layers": 4,
            "layer_types": self.KINDS,
            "num_kv_shared_layers": 4,
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
            "use_double_wide_mlp": False,
            "final_logit_softcapping": None,
        }
        config = {
            "architectures": ["Gemma4AssistantForCausalLM"],
            "model_type": "gemma4_assistant",
            "text_config": text,
            "backbone_hidden_size": H,
            "use_ordered_embeddings": True,
            "num_centroids": self.CENTROIDS,
            "centroid_intermediate_top_k": self.TOP,
            "tie_word_embeddings": True,
            "dtype": "bfloat16",
        }
        scalars = {f"model.layers.{i}.layer_scalar": torch.tensor([s]).bfloat16() for i, s in enumerate(self.SCALARS)}
        write_model(
            out / "gemma4-assistant",
            config,
            {**self.tensors(), **scalars, "masked_embedding.token_ordering": self.ordering},
        )


class NativeHead(Chain):
    def features(self, seen):
        return [seen["z"]]

    def step(self, k, embedded, u, labels, valid):
        p, theta = "mtp.layers.0.", self.target_config["rope_parameters"]["rope_theta"]
        x = torch.cat([self.norm("mtp.pre_fc_norm_embedding", embedded), self.norm("mtp.pre_fc_norm_hidden", u)], -1)
        x = self.linear("mtp.fc", x, H)
        y = self.norm(p + "input_layernorm", x)
        q, gate = self.heads(p + "self_attn.q_proj", y, 4, 2 * HEAD).chunk(2, -1)
        q, key = (
            self.norm(p + "self_attn.q_norm", q),
            self.norm(p + "self_attn.k_norm", self.heads(p + "self_attn.k_proj", y, 2)),
        )
        q, key = (
            torch.cat([rope(t[..., : HEAD // 4], POSITIONS + k, theta), t[..., HEAD // 4 :]], -1) for t in (q, key)
        )
        mixed = (
            self.unrolled(q, key, self.heads(p + "self_attn.v_proj", y, 2)) * gate.transpose(1, 2).flatten(2).sigmoid()
        )
        x = x + self.linear(p + "self_attn.o_proj", mixed, H)
        x = x + self.mlp(p, self.norm(p + "post_attention_layernorm", x), self.target_config["intermediate_size"])
        x = self.norm("mtp.norm", x)
        return F.linear(x, self.embedding), x

    def save(self, models, out):
        source = models / self.target
        head = {name: (value - 1 if value.ndim == 1 else value).bfloat16() for name, value in self.weights.items()}
        tensors = {name: value.clone() for name, value in load_file(source / "model.safetensors").items()}
        if out != models:
            shutil.copytree(source, out / self.target, dirs_exist_ok=True)
        write_model(out / self.target, json.loads((source / "config.json").read_text()), {**tensors, **head})


DRAFTERS = {
    "qwen3-dflash": DFlash,
    "qwen3-eagle3": Eagle3,
    "gemma4-dflash": DFlash,
    "gemma4-assistant": Assistant,
    "qwen3.5-mtp": NativeHead,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=DRAFTERS)
    parser.add_argument("models", type=Path)
    parser.add_argument("--out", type=Path, help="where to write; MODELS_DIR by default")
    parser.add_argument("--rows", type=int, default=64, help="conversations to train on; more make a better drafter")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=90)
    parser.add_argument("--batch", type=int, default=16)
    args = parser.parse_args()
    torch.manual_seed(0)
    target, kind = args.name.split("-")[0], DRAFTERS[args.name]
    model, stack = load(args.models / target)
    config = json.loads((args.models / target / "config.json").read_text())
    ids, mask = chat_rows(target, args.rows, seed=3)
    drafter = kind(target, config.get("text_config", config), stack.embed_tokens.weight, ids, mask)
    data = [
        ids,
        mask,
        *map(torch.cat, zip(*(drafter.features(observe(model, stack, part)) for part in ids.split(32)), strict=True)),
    ]

    def batch_loss():
        pick = torch.randint(len(ids), (args.batch,), device=DEVICE)
        logits, labels, valid = drafter.predict(*(t[pick] for t in data))
        if kind is Eagle3:
            valid = valid & drafter.t2d[labels]
        decay = 0.85 ** torch.arange(labels.shape[-1], device=DEVICE)
        return masked_loss(logits, labels, valid * decay) + getattr(drafter, "extra_loss", 0)

    batch_loss()  # makes the weights
    fit(f"{args.name}/{len(ids)}", drafter.weights.values(), batch_loss, args.steps, args.seconds, rate=3e-3)
    drafter.save(args.models, args.out or args.models)

    corpus.ODDS = (1, 0, 0)  # the wording that a greedy target gives
    held, held_mask = chat_rows(target, 2 * args.batch, seed=4)
    with torch.no_grad():
        logits, labels, valid = drafter.predict(held, held_mask, *drafter.features(observe(model, stack, held)))
    runs = (logits.argmax(-1) == labels)[valid[..., 0]].cumprod(-1).float()
    print(
        f"{args.name}/{len(ids)}: {sum(w.numel() for w in drafter.weights.values())} parameters, held-out first draft "
        f"{runs[:, 0].mean():.3f}, {runs.sum(-1).mean():.2f} of {runs.shape[1]} drafts accepted"
    )


if __name__ == "__main__":
    main()
