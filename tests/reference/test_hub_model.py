"""A published chat model against transformers, from the messages to the log-probabilities."""

import pytest

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a linked list.",
    "Solve 3x + 17 = 1,094.5 step by step.",
    "Übersetze ins Englische: Größere Äpfel kosten 3,50 €.",
    "请用一句话介绍长城。",
    "Что такое фотосинтез?",
    "ما هي عاصمة مصر؟",
    "Explain these: 👩‍👩‍👧 🇯🇵 ✨ é é",
    "   leading blanks,\ttabs\t\tand\n\n\nnewlines \r\n  ",
    "Fix this JSON: {\"a\": [1, 2,, 3], 'b': null}",
    'int main() {\n    for (int i = 0; i < 10; ++i)\n        printf("%d\\n", i);\n}\nWhat does it print?',
    "I'd've thought they'RE done; isn't it so?",
    "?",
    "Summarize https://example.com/a_b?c=1&d=%20 in {{ one }} {% line %}.",
    "Repeat this list: " + ", ".join(f"item {i}" for i in range(60)),
    "Correct the spelling: The quick brwon fox jumpd over the lazy dog, and then it ran home.",
]
CHATS = [[("user", question)] for question in QUESTIONS] + [
    [("system", "You answer like a pirate."), ("user", "How do I boil an egg?")],
    [("system", ""), ("user", "Write a haiku about rain.")],
    [("user", "My name is Ada."), ("assistant", "Hello, Ada!"), ("user", "What is my name?")],
    [("system", "Be brief."), ("user", "2 + 2?"), ("assistant", "4"), ("user", "Times 12?"), ("user", "Explain.")],
]


def test_prompts_tokens_and_log_probabilities(reference, batch):
    conversations = [[{"role": role, "content": text} for role, text in chat] for chat in CHATS]
    results = batch(MODEL, [{"messages": messages, "max_tokens": 24} for messages in conversations])

    tokenizer = reference.transformers.AutoTokenizer.from_pretrained(MODEL)
    for messages, result in zip(conversations, results, strict=True):
        rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(result["prompt_token_ids"]) == rendered
        assert result["prompt_token_ids"] == tokenizer.encode(rendered, add_special_tokens=False)

    torch = reference.torch
    model = reference.transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(reference.DEVICE)
    comparison = reference.Comparison(
        model, results, lambda: torch.cat([reference.reply_logits(model, result) for result in results])
    )
    comparison.check()

    # Each token is the first of its row, and transformers' own choice too unless it is tied to within the error.
    assert comparison.ids[:, 0].tolist() == [token for result in results for token in result["token_ids"]]
    lead = comparison.best - comparison.expected[:, 0]
    print(f"{(lead > 0).sum()} of {len(lead)} tokens differ; transformers' choice leads by at most {lead.max():.2g}")
    assert lead.max() <= 2 * (reference.F32_TOLERANCE if reference.DEVICE == "cpu" else comparison.bf16_bounds()[0])
