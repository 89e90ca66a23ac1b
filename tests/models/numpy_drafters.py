"""Qwen3, the DFlash family and EAGLE-3 in numpy, with no cache: every pass recomputes its whole context."""

from functools import partial

import numpy as np


class Network:
    def __init__(self, checkpoint):
        self.top = checkpoint.config
        self.config = self.top.get("transformer_layer_config", self.top)
        self.tensors = checkpoint.tensors

    def linear(self, name, x):
        return x @ self.tensors[name + ".weight"].T

    def norm(self, name, x):
        return (
            self.tensors[name + ".weight"] * x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])
        )

    def heads(self, layer, kind, x, first_position):
        size = self.config["head_dim"]
        x = self.linear(f"{layer}self_attn.{kind}_proj", x).reshape(len(x), -1, size).swapaxes(0, 1)
        if kind == "v":
            return x * self.top.get("attention_value_scale", 1)
        if f"{layer}self_attn.{kind}_norm.weight" in self.tensors:
            x = self.norm(f"{layer}self_attn.{kind}_norm", x)
        if int(layer.split(".")[-2]) in self.top.get("no_rope_layers", []):
            return x
        theta = self.config.get("rope_parameters", self.config)["rope_theta"]
        angles = (first_position + np.arange(x.shape[1]))[:, None] * theta ** (-np.arange(0, size, 2) / size)
        cos, sin = np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)
        neox_style = self.top.get("rope_is_neox_style", True)
        a, b = np.split(x, 2, -1) if neox_style else (x[..., ::2], x[..., 1::2])
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def attention(self, layer, rows, inputs, sees):
        """For the last `rows` positions of `inputs`."""
        first = len(inputs) - rows
        q = self.heads(layer, "q", inputs[first:], first)
        k, v = (self.heads(layer, kind, inputs, 0) for kind in "kv")
        k, v = (np.repeat(part, len(q) // len(part), 0) for part in (k, v))
        positions = np.arange(len(inputs))
        scores = np.where(sees(positions[first:, None], positions), q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        attended = weights / weights.sum(-1, keepdims=True) @ v
        return self.linear(layer + "self_attn.o_proj", attended.swapaxes(0, 1).reshape(rows, -1))

    def mlp(self, layer, u):
        gate = self.linear(layer + "mlp.gate_proj", u)
        inner = gate * (1 + np.tanh(gate / 2)) / 2 * self.linear(layer + "mlp.up_proj", u)
        return self.linear(layer + "mlp.down_proj", inner)

    def layer(self, layer, x, inputs):
        """The rows of `x` are the last positions of `inputs`, which is what the causal attention reads."""
        x = x + self.attention(layer, len(x), inputs, lambda query, key: key <= query)
        return x + self.mlp(layer, self.norm(layer + "post_attention_layernorm", x))

    def pick(self, hidden):
        rows = self.linear("lm_head", hidden).argmax(-1)
        return (rows + self.tensors["d2t"][rows]).tolist()


class Qwen3(Network):
    def features(self, tokens, layers):
        """The residual stream as it enters each of `layers`."""
        streams = [self.tensors["model.embed_tokens.weight"][tokens]]
        for index in range(max(layers)):
            layer = f"model.layers.{index}."
            streams.append(self.layer(layer, streams[-1], self.norm(layer + "input_layernorm", streams[-1])))
        return np.concatenate([streams[index] for index in layers], -1)


class Dflash(Network):
    """In the speculators layout. `masks` has, for each layer, whether a query of a block at `start` sees a key."""

    def __init__(self, checkpoint, masks):
        super().__init__(checkpoint)
        self.masks = masks
        self.taps = self.top["aux_hidden_state_layer_ids"]

    def convolve(self, name, side, u, v):
        """DFlash 2's convolution of `v`, with a kernel that is projected from `u`."""
        if name + "base_kernel" not in self.tensors:
            return v
        base = self.tensors[name + "base_kernel"]
        dynamic = self.linear(name + "kernel_projection", u).reshape(len(u), *base.shape[:2], -1)
        kernel = (base + np.repeat(dynamic, self.top["conv_group_size"], -1))[:, side]
        return sum(kernel[:, tap] * np.pad(v, ((tap, 0), (0, 0)))[: len(v)] for tap in range(base.shape[1]))

    def draft(self, tokens, features, count):
        skipped = 0 if self.top.get("sample_from_anchor") else 1
        context = self.norm("hidden_norm", self.linear("fc", features))
        x = self.tensors["embed_tokens.weight"][[tokens[-1]] + [self.top["mask_token_id"]] * (count + skipped - 1)]
        x = x * self.top.get("input_embedding_scale", 1)
        for index, mask in enumerate(self.masks):
            layer = f"layers.{index}."
            u, conv = self.norm(layer + "input_layernorm", x), layer + "attention_conv."
            inputs = np.concatenate([context, self.convolve(conv, 0, u, u)])
            x = x + self.convolve(conv, 1, u, self.attention(layer, len(x), inputs, partial(mask, len(context))))
            u, conv = self.norm(layer + "post_attention_layernorm", x), layer + "mlp_conv."
            x = x + self.convolve(conv, 1, u, self.mlp(layer, self.convolve(conv, 0, u, u)))

        drafts = tokens[-1:]
        for y in self.norm("norm", x[skipped:]):
            row = int(self.biased_logits(y, drafts[-1]).argmax())
            drafts.append(row + int(self.tensors["d2t"][row]) if "d2t" in self.tensors else row)
        return drafts[1:]

    def biased_logits(self, y, previous):
        logits = self.linear("lm_head", y) * self.top.get("output_multiplier", 1)
        if cap := self.top.get("final_logit_softcapping"):
            logits = cap * np.tanh(logits / cap)
        if "markov_rank" in self.top:
            return logits + self.linear("markov_head.markov_w2", self.tensors["markov_head.markov_w1.weight"][previous])
        if "selector_rank" in self.top:
            before, after = (self.tensors[f"candidate_selector.{n}_codebook"] for n in ("predecessor", "successor"))
            bias = after @ (before[previous] * self.linear("candidate_selector.hidden_projection", y))
            return np.where(logits >= np.sort(logits)[-self.top["selector_top_k"]], logits + bias, -np.inf)
        return logits


class Eagle3(Network):
    """In the speculators layout."""

    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self.taps = self.top["eagle_aux_hidden_state_layer_ids"]

    def draft(self, tokens, features, count):
        if self.top.get("norm_before_fc"):
            features = self.norm("input_norm", features)
        if self.top.get("fc_norm"):
            features = np.hstack([self.norm(f"fc_norm.{i}", part) for i, part in enumerate(np.hsplit(features, 3))])
        states = self.linear("fc", features)
        drafts = []
        for _ in range(count):
            embeddings = self.norm("layers.0.input_layernorm", self.tensors["embed_tokens.weight"][tokens[1:] + drafts])
            normed = self.norm("layers.0.hidden_norm", states)
            residual = normed if self.top.get("norm_before_residual") else states
            x = self.layer("layers.0.", residual[-1:], np.hstack([embeddings, normed]))
            drafts += self.pick(self.norm("norm", x))
            states = np.vstack([states, self.norm("norm", x) if self.top.get("norm_output") else x])
        return drafts


def count_rounds(target, drafter, result, block_size, max_tokens):
    """The rounds, drafts and accepted drafts with which `drafter` reaches the first `max_tokens` tokens of `result`,
    which must go on for a block beyond them."""
    tokens = result["prompt_token_ids"] + result["token_ids"]
    features = target.features(tokens, drafter.taps)
    known = len(result["prompt_token_ids"]) + 1
    end = known - 1 + max_tokens
    rounds = drafted = accepted = 0
    while known < end:
        drafts = drafter.draft(tokens[:known], features[: known - 1], min(block_size - 1, end - known))
        matches = int(np.cumprod(np.array(drafts) == tokens[known : known + len(drafts)]).sum())
        rounds, drafted, accepted = rounds + 1, drafted + len(drafts), accepted + matches
        known += matches + 1
    return rounds, drafted, accepted
