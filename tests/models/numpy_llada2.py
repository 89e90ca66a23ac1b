"""LLaDA2's forward pass in NumPy, and random checkpoints for it. tests/reference checks it against mlx-vlm."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

TOY = Path(__file__).parent.parent / "data" / "models" / "llada2"
MASK = 5
SMALL = json.loads((TOY / "config.json").read_text()) | {"num_experts": 16, "num_experts_per_tok": 3}


def round_to_bf16(x):
    bits = np.asarray(x, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def best(values, count):
    """A mask of the `count` largest along the last axis, the lower index first on ties."""
    return np.argsort(np.argsort(-values, -1, kind="stable"), -1) < count


class Llada2:
    """Its weights are random, exact in both F16 and BF16, and large enough that each of them moves the logits."""

    def __init__(self, config, seed=0):
        self.config, self.tensors = config, {}
        self.round = lambda x: x  # Applied to the inputs of every matmul.
        self.rng = np.random.default_rng(seed)
        self.pool = self.rng.integers(-110, 111, 1 << 21).astype(np.float16) / 64
        hidden, head, heads = config["hidden_size"], config["head_dim"], config["num_attention_heads"]
        self.add_matrix("model.word_embeddings", config["vocab_size"], hidden, 2)
        if not config["tie_word_embeddings"]:
            self.add_matrix("lm_head", config["vocab_size"], hidden, 2)
        self.add_vector("model.norm.weight", hidden, 1)
        for i in range(config["num_hidden_layers"]):
            p = f"model.layers.{i}."
            qkv = (heads + 2 * config["num_key_value_heads"]) * head
            self.add_matrix(p + "attention.query_key_value", qkv, hidden, bias=config["use_qkv_bias"])
            self.add_matrix(p + "attention.dense", hidden, heads * head, bias=config["use_bias"])
            for name in ("input", "post_attention"):
                self.add_vector(f"{p}{name}_layernorm.weight", hidden, 1)
            for name in ("query", "key") if config["use_qk_norm"] else ():
                self.add_vector(f"{p}attention.{name}_layernorm.weight", head, 1.5)
            if i < config["first_k_dense_replace"]:
                self.add_mlp(p + "mlp.", config["intermediate_size"])
                continue
            self.add_matrix(p + "mlp.gate", config["num_experts"], hidden)
            self.add_vector(p + "mlp.gate.expert_bias", config["num_experts"], 0)
            for expert in range(config["num_experts"]):
                self.add_mlp(f"{p}mlp.experts.{expert}.", config["moe_intermediate_size"])
            if config["num_shared_experts"]:
                self.add_mlp(p + "mlp.shared_experts.", config["num_shared_experts"] * config["moe_intermediate_size"])

    def add_matrix(self, module, rows, columns, gain=1, bias=False):
        values = np.resize(np.roll(self.pool, self.rng.integers(len(self.pool)))[:-1], (rows, columns))
        self.tensors[module + ".weight"] = values * np.float16(gain / 2 ** round(np.log2(columns) / 2))
        if bias:
            self.add_vector(module + ".bias", rows, 0)

    def add_vector(self, name, size, mean):
        self.tensors[name] = (mean + self.rng.integers(-16, 17, size) / 64).astype(np.float16)

    def add_mlp(self, prefix, width):
        for name in ("gate_proj", "up_proj"):
            self.add_matrix(prefix + name, width, self.config["hidden_size"])
        self.add_matrix(prefix + "down_proj", self.config["hidden_size"], width)

    def write(self, folder, dtype=np.float16):
        shutil.copytree(TOY, folder)
        (folder / "config.json").write_text(json.dumps(self.config))
        save_file({name: v.astype(dtype, copy=False) for name, v in self.tensors.items()}, folder / "model.safetensors")
        return folder

    def linear(self, x, module):
        y = self.round(x) @ self.tensors[module + ".weight"].astype(np.float32).T
        return y + self.tensors.get(module + ".bias", 0)

    def norm(self, x, module):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * self.tensors[module + ".weight"]

    def mlp(self, x, prefix):
        gate = self.linear(x, prefix + "gate_proj")
        return self.linear(gate * sigmoid(gate) * self.linear(x, prefix + "up_proj"), prefix + "down_proj")

    def rotate(self, x):
        pairs = self.config.get("rotary_dim", int(x.shape[-1] * self.config.get("partial_rotary_factor", 0.5))) // 2
        angles = np.arange(x.shape[1])[:, None] * self.config["rope_theta"] ** -(np.arange(pairs) / pairs)
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        first, second, rest = np.split(x, [pairs, 2 * pairs], -1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def attention(self, x, prefix, block):
        heads, kv_heads, head = (self.config[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim"))
        qkv = self.linear(x, prefix + "query_key_value").reshape(len(x), -1, head).swapaxes(0, 1)
        q, k, v = np.split(qkv, [heads, heads + kv_heads])
        if self.config["use_qk_norm"]:
            q, k = self.norm(q, prefix + "query_layernorm"), self.norm(k, prefix + "key_layernorm")
        k, v = (self.round(t).repeat(heads // kv_heads, 0) for t in (self.rotate(k), v))
        blocks = np.arange(len(x)) // block
        scores = self.round(self.rotate(q)) @ k.swapaxes(1, 2) / head**0.5
        weights = np.exp(log_softmax(np.where(blocks[:, None] >= blocks, scores, -np.inf)))
        return self.linear((self.round(weights) @ v).swapaxes(0, 1).reshape(len(x), -1), prefix + "dense")

    def experts(self, x, prefix, block):
        config = self.config
        scores = sigmoid(self.linear(x, prefix + "gate"))
        ranks = scores + self.tensors[prefix + "gate.expert_bias"]
        if "expert_capacity" in config:
            peaks = ranks.reshape(-1, block, ranks.shape[-1]).max(1)
            candidates = best(peaks, config["expert_capacity"]).repeat(block, 0)
        else:
            groups = np.sort(ranks.reshape(len(x), config["n_group"], -1))
            candidates = best(groups[..., -2:].sum(-1), config["topk_group"]).repeat(groups.shape[-1], 1)
        weights = scores * best(np.where(candidates, ranks, -np.inf), config["num_experts_per_tok"])
        if config["norm_topk_prob"] and config["num_experts_per_tok"] > 1:
            weights /= weights.sum(-1, keepdims=True)
        out = self.mlp(x, prefix + "shared_experts.") if config["num_shared_experts"] else np.zeros_like(x)
        for expert in np.flatnonzero(weights.any(0)):
            rows = weights[:, expert] > 0
            share = config["routed_scaling_factor"] * weights[rows, expert, None]
            out[rows] += share * self.mlp(x[rows], f"{prefix}experts.{expert}.")
        return out

    def logits(self, tokens, block):
        """Of the last block of `tokens`, which are whole blocks."""
        x = self.tensors["model.word_embeddings.weight"][tokens].astype(np.float32)
        for i in range(self.config["num_hidden_layers"]):
            p = f"model.layers.{i}."
            x = x + self.attention(self.norm(x, p + "input_layernorm"), p + "attention.", block)
            u = self.norm(x, p + "post_attention_layernorm")
            dense = i < self.config["first_k_dense_replace"]
            x = x + (self.mlp(u, p + "mlp.") if dense else self.experts(u, p + "mlp.", block))
        head = "model.word_embeddings" if self.config["tie_word_embeddings"] else "lm_head"
        return self.linear(self.norm(x[-block:], "model.norm"), head)


def one_step_request(prompt_size, block):
    """Two blocks, each filled in one pass. So its reply lists the logits of masks after known tokens."""
    prompt = np.random.default_rng(prompt_size).integers(20, 1024, prompt_size).tolist()
    options = {"steps": 1, "temperature": 0, "top_logprobs": 20, "ignore_eos": True, "block_length": block}
    return {"prompt_token_ids": prompt, "max_tokens": 2 * block - prompt_size % block} | options


def one_step_errors(result, block, logits):
    """For each row of the reply to `one_step_request`: its listed log-probabilities, less those of `logits`."""
    tokens, start = result["prompt_token_ids"] + result["token_ids"], len(result["prompt_token_ids"])
    expected = []
    for end in (len(tokens) - block, len(tokens)):
        expected += list(log_softmax(logits(tokens[:start] + [MASK] * (end - start), block))[start - end :])
        start = end
    rows = zip(result["top_logprobs"], expected, strict=True)
    return np.array([[entry["logprob"] - row[entry["id"]] for entry in listed] for listed, row in rows])


def check_logits(model, results, block, on_gpu):
    """The CPU computes in F32. The GPU's yardstick is how far this model moves when its operands are rounded to BF16.
    Only the median row is bounded there, since a row whose experts are nearly tied may go either way."""

    def errors():
        return np.concatenate([one_step_errors(result, block, model.logits) for result in results])

    exact = errors()
    if not on_gpu:
        assert np.abs(exact).max() < 1e-3
        return
    model.round = round_to_bf16
    rounded = errors()
    model.round = lambda x: x
    ours, rounding = (np.median(np.sqrt(np.square(rows).mean(-1))) for rows in (exact, exact - rounded))
    print(f"median row: error {ours:.2g}, BF16 rounding {rounding:.2g}")
    assert ours < 2 * rounding


DELETE, SPLIT = 20, 21


def chatterer(**changes):
    """A model that writes only a dozen tokens, with all degrees of confidence, so that every rule of filling and
    editing comes into play. DELETE and SPLIT are among them."""
    model = Llada2(SMALL | {"num_hidden_layers": 2} | changes, seed=1)
    model.tensors["lm_head.weight"][np.r_[:20, 32:1024]] = 0
    model.tensors["lm_head.weight"] *= np.float16(2)
    model.tensors["model.word_embeddings.weight"] *= np.float16(4)
    return model
