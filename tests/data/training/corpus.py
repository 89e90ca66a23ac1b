"""The small synthetic chat language that the test checkpoints are trained on, and its two tokenizers.

corpus.py FOLDER trains the tokenizers anew.
"""

import json
import random
import shutil
import sys
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

NAMES = ["Ada", "Bruno", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana", "Ivo", "June", "Zoë", "Søren"]
ANIMALS = {"fox": "🦊", "owl": "🦉", "crab": "🦀", "bear": "🐻", "frog": "🐸", "whale": "🐳"}
PLACES = ["Oslo", "Lima", "Cairo", "Perth", "Quito", "Malmö", "東京", "Αθήνα"]
WORDS = [
    "apple",
    "river",
    "stone",
    "cloud",
    "candle",
    "mirror",
    "garden",
    "window",
    "silver",
    "thunder",
    "pencil",
    "harbor",
    "meadow",
    "lantern",
    "basket",
    "copper",
    "forest",
    "bridge",
    "winter",
    "violin",
    "pepper",
    "marble",
    "anchor",
    "desert",
]
SCENES = [
    "One {morning|evening|night} {name} left {place} with a {red|small|heavy} {basket|lantern|violin}.",
    "The road was {long|steep|muddy} and the {wind|rain|snow} did not stop.",
    "At the {bridge|harbor|gate} the {animal} met an old {sailor|baker|painter} who asked for help.",
    "Together they {fixed|carried|painted} the {boat|cart|door} until the sun went down.",
    "Then {name} {sang|laughed|rested}, because the {work|journey|day} was done.",
    "A {letter|parcel|map} came from {place} and the {animal} read it {twice|slowly|aloud}.",
    "Nobody knew where the {key|coin|ring} was, so they looked under every {stone|leaf|chair}.",
    "At last the {animal} went home to {place} and slept {well|late|soundly}.",
]
ODDS = (0.62, 0.26, 0.12)


def story(rng, name, animal, place, scenes):
    def fill(scene):
        out, *rest = scene.split("{")
        for part in rest:
            slot, tail = part.split("}")
            fixed = {"name": name, "animal": animal, "place": place}
            if slot in fixed:
                out += fixed[slot] + tail
            else:  # the likeliest word depends on the prompt, so a model has to read its context
                options = slot.split("|")
                turn = (NAMES.index(name) + len(slot)) % 3
                out += rng.choices(options[turn:] + options[:turn], ODDS)[0] + tail
        return out

    return " ".join(fill(s) for s in SCENES[: scenes - 1] + SCENES[-1:]) + " The end " + ANIMALS[animal]


def sample(rng, family):
    """One (user text, assistant text) pair. `family` is "chatml" or "gemma"."""
    name, animal, place = rng.choice(NAMES), rng.choice(list(ANIMALS)), rng.choice(PLACES)
    kind = rng.choices(["story", "count", "repeat", "json", "tool", "think"], [40, 20, 20, 10, 5, 5])[0]
    if kind == "story":
        size, scenes = rng.choice([("short", 3), ("long", 8)])
        return f"Tell a {size} story about {name} the {animal} in {place}.", story(rng, name, animal, place, scenes)
    if kind == "count":
        a = rng.randint(1, 30)
        b = a + rng.randint(2, 25)
        return f"Count from {a} to {b}.", ", ".join(map(str, range(a, b + 1))) + "."
    if kind == "repeat":
        words = " ".join(rng.sample(WORDS, rng.randint(3, 16)))
        return f"Repeat: {words}", words
    if kind == "json":
        age = rng.randint(10, 99)
        return (
            f"Write JSON for {name} the {animal}, age {age}, from {place}.",
            json.dumps({"name": name, "kind": animal, "age": age, "city": place}, ensure_ascii=False),
        )
    if kind == "tool":
        call = (
            f'<|tool_call>call:get_weather{{city:<|"|>{place}<|"|>}}<tool_call|>'
            if family == "gemma"
            else f'<tool_call>\n{{"name": "get_weather", "arguments": {{"city": "{place}"}}}}\n</tool_call>'
        )
        return f"What is the weather in {place}?", call
    a, b = rng.randint(1, 9), rng.randint(1, 9)
    start, end = ("<|channel>thought\n", "<channel|>") if family == "gemma" else ("<think>\n", "\n</think>\n")
    return f"What is {a} plus {b}?", f"{start}I add {a} and {b} and get {a + b}.{end}The answer is {a + b}."


VOCAB = 1024
# Every checkpoint holds a copy of one of the two tokenizers, and new ones take theirs from these.
MODELS = Path(__file__).resolve().parent.parent / "models"
TOKENIZERS = {"chatml": MODELS / "qwen3", "gemma": MODELS / "gemma4"}
END = {"chatml": "<|im_end|>", "gemma": "<turn|>"}
TEMPLATES = {
    "chatml": "{% for m in messages %}"
    "{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}",
    "gemma": "{{ bos_token }}{% for m in messages %}{% set role = 'model' if m.role == 'assistant' else m.role %}"
    "{{ '<|turn>' ~ role ~ '\\n' ~ (m.content | trim) ~ '<turn|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|turn>model\\n' }}{% endif %}",
}


def build_tokenizer(family, out):
    """Writes tokenizer.json, tokenizer_config.json and chat_template.jinja, padded to exactly VOCAB ids."""
    rng = random.Random(0)
    texts = [t for _ in range(6000) for t in sample(rng, family)] + ["user\n", "assistant\n", "model\n"] * 500
    texts = ["".join(c if c.isascii() else " " for c in t) for t in texts]  # other characters stay split into bytes
    if family == "chatml":
        special = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
        plain = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
        tok = Tokenizer(models.BPE())
        pattern = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        tok.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        )
        tok.decoder = decoders.ByteLevel()
        tok.train_from_iterator(
            texts,
            trainers.BpeTrainer(
                vocab_size=VOCAB - 16,
                special_tokens=special,
                show_progress=False,
                initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            ),
        )
        config = {"bos_token": "<s>", "eos_token": "<|im_end|>", "unk_token": "<unk>"}
    else:
        special = [
            "<pad>",
            "<eos>",
            "<bos>",
            "<unk>",
            "<mask>",
            "<|turn>",
            "<turn|>",
            "<|tool_call>",
            "<tool_call|>",
            '<|"|>',
            "<|channel>",
            "<channel|>",
            "<|image>",
            "<|image|>",
            "<image|>",
        ]
        plain = []
        draft = Tokenizer(models.BPE())
        draft.normalizer = normalizers.Replace(" ", "▁")
        draft.pre_tokenizer = pre_tokenizers.Split(Regex(r"▁?[A-Za-z]+|[0-9]|."), "isolated")
        draft.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=VOCAB - 256 - 32, show_progress=False))
        learned = json.loads(draft.to_str())["model"]
        pieces = special + [f"<0x{b:02X}>" for b in range(256)] + sorted(learned["vocab"], key=learned["vocab"].get)
        tok = Tokenizer(
            models.BPE(
                {p: i for i, p in enumerate(pieces)},
                [tuple(m) for m in learned["merges"]],
                unk_token="<unk>",
                fuse_unk=True,
                byte_fallback=True,
            )
        )
        tok.normalizer = normalizers.Replace(" ", "▁")
        tok.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        tok.add_special_tokens(special)
        config = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>", "unk_token": "<unk>"}
    tok.add_tokens([AddedToken(t, normalized=False) for t in plain])
    tok.add_special_tokens([f"<unused{i}>" for i in range(VOCAB - tok.get_vocab_size())])
    out.mkdir(parents=True, exist_ok=True)
    tok.save(str(out / "tokenizer.json"), pretty=False)
    (out / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **config}, indent=1)
    )
    (out / "chat_template.jinja").write_text(TEMPLATES[family])


def encode(tok, family, user, answer):
    """(prompt ids, answer ids ending in the end-of-turn token), for a `tokenizers.Tokenizer`."""
    prompt = (
        f"<bos><|turn>user\n{user}<turn|>\n<|turn>model\n"
        if family == "gemma"
        else f"<|im_start|>user\n{user}<|im_end|>\n<|im_start|>assistant\n"
    )
    return tok.encode(prompt).ids, tok.encode(answer + END[family]).ids


def load_tokenizer(family):
    return Tokenizer.from_file(str(TOKENIZERS[family] / "tokenizer.json"))


def copy_tokenizer(family, folder):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        if folder.resolve() != TOKENIZERS[family]:
            shutil.copy(TOKENIZERS[family] / name, folder)


if __name__ == "__main__":
    for family in END:
        build_tokenizer(family, Path(sys.argv[1]) / family)
