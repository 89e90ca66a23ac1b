"""A one-layer Llama whose weights make it give a fixed reply, whatever the prompt.

The text between the reply's markers becomes tokens that no prompt can hold, numbered in order. The one attention head
finds the latest of them, and the output head picks the token that follows both it and the current token.
"""

import itertools
import json
import re

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

HEAD = 64
HIDDEN = 2 * HEAD  # The current token, then the latest numbered one; each is one-hot.
VOCABULARY = 320


def write_tokenizer(folder, pieces, special, added):
    """Gives the ids of `pieces`. With no merges, a prompt is single bytes and markers."""
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelt = [piece if piece in special + added else to_bytes.pre_tokenize_str(piece)[0][0] for piece in pieces]
    words = sorted(pre_tokenizers.ByteLevel.alphabet()) + [word for word in spelt if word not in special + added]
    tokenizer = Tokenizer(BPE({word: index for index, word in enumerate(dict.fromkeys(words))}, []))
    tokenizer.pre_tokenizer = to_bytes
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    tokenizer.save(str(folder / "tokenizer.json"))
    return [tokenizer.token_to_id(word) for word in spelt]


def make_weights(chains, numbered):
    """Each chain begins with a token that a prompt may end with."""
    embedding, head = np.zeros((2, VOCABULARY, HIDDEN), np.float32)
    query, key, value = np.zeros((3, HEAD, HIDDEN), np.float32)
    slot = {token: index + 1 for index, token in enumerate(dict.fromkeys(itertools.chain(*chains)))}
    for token in range(VOCABULARY):
        embedding[token, slot.get(token, 0)] = 1
    query[HEAD - 1] = 1  # RoPE barely turns the last pair of a head.
    value[0, :HEAD] = 1 / 16
    for number, token in enumerate(numbered, 1):
        key[HEAD - 1, slot[token]] = number
        value[[0, number], slot[token]] = 0, 1 / 16

    steps = []
    for chain in chains:
        latest = 0
        for token, following in itertools.pairwise(chain):
            latest = numbered.index(token) + 1 if token in numbered else latest
            steps.append(([slot[token], HEAD + latest], following))
            head[following, steps[-1][0]] = 4
    assert all(list(np.flatnonzero(head[:, state].all(axis=1))) == [following] for state, following in steps)

    layer = {
        "self_attn.q_proj": query,
        "self_attn.k_proj": key,
        "self_attn.v_proj": value,
        "self_attn.o_proj": np.eye(HIDDEN, HEAD, -HEAD),
        **{f"mlp.{name}_proj": np.zeros((HIDDEN, HIDDEN)) for name in ("gate", "up", "down")},
        **{f"{name}_layernorm": np.ones(HIDDEN) for name in ("input", "post_attention")},
    }
    weights = {f"model.layers.0.{name}": array for name, array in layer.items()}
    weights |= {"model.embed_tokens": embedding, "model.norm": np.ones(HIDDEN), "lm_head": head}
    return {f"{name}.weight": array.astype(np.float32) for name, array in weights.items()}


def write_scripted_model(folder, template, reply, special, added):
    """The first of the `special` tokens follows the reply and ends it. The prompt must end with a line feed.

    `reply` may also be a dictionary of replies, by the `added` token that the prompt ends with.
    """
    markers = "|".join(map(re.escape, special + added))
    replies = reply if isinstance(reply, dict) else {"\n": reply}
    scripts = [[cue, *filter(None, re.split(f"({markers})", text)), special[0]] for cue, text in replies.items()]
    pieces = list(itertools.chain(*scripts))
    ids = dict(zip(pieces, write_tokenizer(folder, pieces, special, added), strict=True))
    numbered = [ids[piece] for piece in pieces if len(piece) > 1 and (piece in replies or piece not in special + added)]
    chains = [[ids[piece] for piece in script] for script in scripts]
    save_file(make_weights(chains, numbered), folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN,
        "head_dim": HEAD,
        "vocab_size": VOCABULARY,
        "rope_theta": 1e9,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "eos_token_id": ids[special[0]],
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "", "eos_token": special[0]}))
    (folder / "chat_template.jinja").write_text(template)
    return folder
