"""The tokenizer against the `tokenizers` package."""

import json
import random
from pathlib import Path

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors, trainers
from tokenizers.models import BPE

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + BLANKS
QWEN = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + BLANKS
QWEN35 = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + BLANKS
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + BLANKS
)

TEXTS = [
    "",
    " ",
    "Hello, world! It's 2024, and THEY'RE here: we'll pay $1,234,567.89 (or 3½).",
    "Η Αθήνα είναι όμορφη. Привет, мир! 你好，世界。こんにちは 한국어 مرحبا بالعالم नमस्ते दुनिया สวัสดี",
    "👩‍👩‍👧 🇸🇪 e\u0301 é \u212b A\u030a ﬁ ǅ \u1112\u1161\u11ab q\u0307\u0323 'ſ \ufdfa",
    "def f(x):\n\tif x <= 10:  # camelCaseName\r\n        return {'a': [1, 22, 333]}\n\n\n/* HTMLParser */\n",
    "a" + "".join(" " * n + "b" + "\n" * (n % 4) for n in range(12)) + "   ",
    "\x00\x0b\x0c\x1c\x1f\x7f \x85 \xa0\xad \u180e  \u180ex\u2003\u2028\u200b\u3000\ufeff ▁▁x",
    "<s>user\n<think> a </think>\n\n<b>bold</b> <s><s> <s",
    "x  <left>  <right>  y word swordfish _word word. norm al\u0301 é<s>",
]
FRAGMENTS = [*sorted(set("".join(TEXTS))), *" ".join(TEXTS).split(" "), *[" ", "  ", "\n", "<s>", "word"] * 20]


def random_texts(count):
    rng = random.Random(7)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randrange(1, 24))) for _ in range(count)]


def train(tokenizer, *, byte_level, bos=False):
    """Gives the pipeline a vocabulary that leaves some characters out, and added tokens of each kind."""
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        show_progress=False,
        special_tokens=["<unk>", "<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if byte_level else ["▁"],
        limit_alphabet=256 if byte_level else 100,
    )
    tokenizer.train_from_iterator(random_texts(300), trainer)
    description = json.loads(tokenizer.to_str())
    if description["model"]["byte_fallback"]:
        vocab = description["model"]["vocab"]
        vocab.update({f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)})
    tokenizer = Tokenizer.from_str(json.dumps(description))
    raw = [AddedToken(text, normalized=False) for text in ["<think>", "</think>", "<b>", "\n\n", "\n\n\n"]]
    flagged = [
        AddedToken("<left>", lstrip=True, normalized=False),
        AddedToken("<right>", rstrip=True),
        AddedToken("word", single_word=True, normalized=False),
        AddedToken("norm al", normalized=True),
    ]
    tokenizer.add_tokens(raw + flagged)
    if bos:
        template = processors.TemplateProcessing(single="<s> $A <unk>", special_tokens=[("<s>", 1), ("<unk>", 0)])
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


def byte_level(*steps, normalizer=None, gpt2=False, prefix_space=False, ignore_merges=False, bos=False):
    tokenizer = Tokenizer(BPE(ignore_merges=ignore_merges))
    tokenizer.normalizer = normalizer
    spell = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=gpt2)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, spell])
    tokenizer.decoder = decoders.ByteLevel()
    return train(tokenizer, byte_level=True, bos=bos)


def sentencepiece(*, normalizer=None, pre_tokenizer=None, strip=False, fallback=True, fuse_unk=True, decoder=None):
    tokenizer = Tokenizer(BPE(unk_token="<unk>", fuse_unk=fuse_unk, byte_fallback=fallback))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoder or decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * strip)
    return train(tokenizer, byte_level=False, bos=True)


def split(pattern, behavior="isolated", invert=False):
    return pre_tokenizers.Split(Regex(pattern), behavior, invert)


MARK_SPACES = normalizers.Replace(" ", "▁")
PIPELINES = {
    "gpt2": lambda: byte_level(gpt2=True),
    "gpt2-prefix-space": lambda: byte_level(gpt2=True, prefix_space=True),
    "smollm2": lambda: byte_level(pre_tokenizers.Digits(individual_digits=True), gpt2=True),
    "llama3": lambda: byte_level(split(LLAMA3), ignore_merges=True, bos=True),
    "qwen": lambda: byte_level(split(QWEN), normalizer=normalizers.NFC()),
    "qwen3.5": lambda: byte_level(split(QWEN35), normalizer=normalizers.NFC()),
    "tekken": lambda: byte_level(split(TEKKEN), ignore_merges=True, bos=True),
    "gemma": lambda: sentencepiece(
        normalizer=MARK_SPACES, pre_tokenizer=pre_tokenizers.Split(" ", "merged_with_previous")
    ),
    "llama2": lambda: sentencepiece(
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), MARK_SPACES]), strip=True
    ),
    "llama2-metaspace": lambda: sentencepiece(
        pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first", split=False), strip=True
    ),
    "metaspace-unknowns": lambda: sentencepiece(
        normalizer=normalizers.NFKC(),
        pre_tokenizer=pre_tokenizers.Metaspace(),
        decoder=decoders.Metaspace(),
        fallback=False,
    ),
    "unfused-unknowns": lambda: sentencepiece(normalizer=normalizers.NFD(), fallback=False, fuse_unk=False),
    "squeezed": lambda: byte_level(
        pre_tokenizers.Punctuation("contiguous"),
        pre_tokenizers.Digits(),
        normalizer=normalizers.Sequence(
            [normalizers.NFKD(), normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
        ),
    ),
    "removed": lambda: byte_level(split(r"\w+|[^\w\s]+", "removed", invert=True)),
    "merged": lambda: byte_level(split(r"\s", "merged_with_next"), split(r"[a-e]", "merged_with_previous")),
}
PUBLISHED = ["gpt2", "smollm2", "llama3", "qwen", "tekken", "gemma", "llama2"]


def check_encoding(drive, reference, texts, source=None):
    cases = [(text, index % 2 == 0) for index, text in enumerate(texts)]
    results = drive(source or reference, [{"encode": text, "add_special_tokens": add} for text, add in cases])
    for (text, add), ids in zip(cases, results, strict=True):
        assert ids == reference.encode(text, add_special_tokens=add).ids, ascii(text[:300])
    return results


def check_agreement(drive, reference, texts):
    cases = [(ids, skip) for ids in check_encoding(drive, reference, texts) for skip in (False, True)]
    results = drive(reference, [{"decode": ids, "skip_special_tokens": skip} for ids, skip in cases])
    for (ids, skip), text in zip(cases, results, strict=True):
        assert text == reference.decode(ids, skip_special_tokens=skip), ids


@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines(drive, name):
    check_agreement(drive, PIPELINES[name](), TEXTS + random_texts(600))


@pytest.mark.parametrize("name", ["qwen3", "gemma4"])
def test_small_checkpoints(drive, models, name):
    check_agreement(drive, Tokenizer.from_file(str(models / name / "tokenizer.json")), TEXTS + random_texts(300))


@pytest.mark.slow
def test_smollm2(drive):
    reference = Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sources = [path.read_text() for path in sorted((Path(__file__).parents[2] / "src" / "text").rglob("*.cc"))]
    check_agreement(drive, reference, TEXTS + random_texts(3000) + sources)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_megabyte_of_one_character(drive, name):
    check_encoding(drive, PIPELINES[name](), [unit * 1_000_000 for unit in "aA 7\n"] + ["\u0307\u0323" * 250_000])


def test_broken_characters_decode_alike(drive):
    reference, rng = PIPELINES["gpt2"](), random.Random(3)
    cases = [rng.choices(range(reference.get_vocab_size() + 5), k=12) for _ in range(500)]
    results = drive(reference, [{"decode": ids, "skip_special_tokens": False} for ids in cases])
    assert results == [reference.decode(ids, skip_special_tokens=False) for ids in cases]


def test_merges_as_strings_before_the_vocabulary_with_escapes(drive):
    reference = PIPELINES["llama3"]()
    description = json.loads(reference.to_str())
    description["model"]["merges"] = [" ".join(pair) for pair in description["model"]["merges"]]
    check_encoding(drive, reference, TEXTS, source=json.dumps(description, sort_keys=True).encode("utf-8-sig"))


def marked(*parts):
    """A request whose every second part is untrusted."""
    ends = [len("".join(parts[: n + 1]).encode()) for n in range(len(parts))]
    return {"encode": "".join(parts), "untrusted": [ends[n - 1 : n + 1] for n in range(1, len(parts), 2)]}


@pytest.mark.parametrize("name", PUBLISHED)
def test_messages_cannot_make_control_tokens(drive, name):
    reference = PIPELINES[name]()
    controls = {reference.token_to_id(text) for text in ["<s>", "<think>", "</think>", "<right>"]}
    plain = "e\u0301 <b>x\n\n\n norm al "
    requests = [
        marked("<s>", plain, "<think> <right>"),
        marked("<s>", "e\u0301 <s> <think> <right></th", "ink><think> <right>"),
    ]
    harmless, hostile = drive(reference, requests)
    assert harmless == reference.encode(requests[0]["encode"], add_special_tokens=False).ids
    assert [token for token in hostile if token in controls] == [token for token in harmless if token in controls]
    assert "<s> <think> <right></think>" in reference.decode(hostile)


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_merging_cannot_make_a_control_token(drive, ignore_merges):
    vocab = {"<": 0, "s": 1, ">": 2, "<s": 3, "<s>": 4}
    reference = Tokenizer(BPE(vocab, [("<", "s"), ("<s", ">")], ignore_merges=ignore_merges))
    reference.decoder = decoders.ByteLevel()
    reference.add_special_tokens(["<s>"])
    assert drive(reference, [marked("<s>", "<s>")]) == [[4, 3, 2]]


def split_on(regex):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("normalizer", {"type": "Precompiled"}, 'normalizer "Precompiled"'),
        ("normalizer", {"type": "Replace"}, '"normalizer" is malformed.*pattern'),
        ("pre_tokenizer", {"type": "BertPreTokenizer"}, "BertPreTokenizer"),
        ("pre_tokenizer", split_on("(a"), "bad regular expression"),
        ("pre_tokenizer", split_on("[a-z&&[^b]]"), "&&"),
        ("pre_tokenizer", split_on(r"\h+"), r"\\h"),
        ("pre_tokenizer", split_on("(a+)+b|."), "match limit"),
        ("post_processor", {"type": "BertProcessing"}, "BertProcessing"),
        ("decoder", {"type": "WordPiece"}, "WordPiece"),
        ("decoder", None, "no ByteLevel"),
        ("model", {"type": "Unigram", "vocab": [["a", 0.0]]}, "Unigram"),
        ("model", {"vocab": {"a": 0}, "dropout": 0.1}, "dropout"),
        ("model", {"vocab": {"a": 0}, "end_of_word_suffix": "</w>"}, "end_of_word_suffix"),
        ("model", {"vocab": {"a": 0}, "merges": ["a a"]}, '"aa", which is not in its vocabulary'),
        ("model", {"vocab": {"a": 2**31 - 1}}, "whole number below"),
        ("added_tokens", [{"id": -1, "content": "a"}], "whole number below"),
    ],
)
def test_refusals_name_the_cause(drive, models, key, value, message):
    description = json.loads((models / "qwen3" / "tokenizer.json").read_bytes()) | {key: value}
    with pytest.raises(RuntimeError, match=message):
        drive(description, [{"encode": "a" * 60 + " b", "add_special_tokens": False}])


def test_damaged_files(drive, models):
    whole = (models / "qwen3" / "tokenizer.json").read_bytes()
    for source, message in [
        (whole[: len(whole) // 2], "tokenizer.json: the JSON is cut off"),
        (whole.replace("Ġ".encode(), b"\xff"), "expected UTF-8"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            drive(source, [])
