"""Seeded random schemas whose strings and arrays are bounded, prompts to go with them, and the methods to try."""

import datetime
import enum
import json
import random
import uuid
from typing import Annotated, Literal

import pydantic

KEYS = ["name", "kind", "age", "city", "title", "description", "tags", "id", "größe", "a/b", 'say "x"', "type", "$ref"]
WORDS = ["owl", "fox", "whale", "red", "read", "Oslo", "東京", "a\nb", "http://x/y", ""]
PATTERNS = [r"^[A-Z][a-z]{1,8}$", r"^\d{3}-\d{2}$", "^(owl|fox)s?$", "^a$|^bc$", r"^.{1,4}\.é$", "^[^a-z]{2}$"]

# The checkpoint, its drafter and the request's options.
METHODS = {
    "plain": ("qwen3", None, {"draft_kind": "none"}),
    "ngram": ("qwen3", None, {"draft_kind": "ngram", "draft_policy": "fixed"}),
    "dflash": ("qwen3", "qwen3-dflash", {"draft_policy": "fixed"}),
    "tree": ("qwen3", "qwen3-dflash", {"draft_policy": "fixed", "draft_tree_size": 12}),
    "eagle3": ("qwen3", "qwen3-eagle3", {"draft_policy": "fixed"}),
    "mtp": ("qwen3.5", None, {"draft_kind": "mtp", "draft_policy": "fixed"}),
    "assistant": ("gemma4", "gemma4-assistant", {"draft_policy": "fixed"}),
    "self": ("nemotron", None, {"draft_kind": "self", "draft_policy": "fixed", "block_length": 8}),
    "masked": ("nemotron", None, {"generation_mode": "diffusion"}),
    "canvas": ("diffusion-gemma", None, {}),
    "turbo": ("diffusion-gemma", None, {"diffusion_turbo": True, "turbo_compact": True}),
}
DIFFUSION = ["masked", "canvas", "turbo"]


class Kind(enum.StrEnum):
    OWL = "owl"
    FOX = "fox"


class Cat(pydantic.BaseModel):
    pet: Literal["cat"] = "cat"
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    pet: Literal["dog"] = "dog"
    good: bool


class Tree(pydantic.BaseModel):
    leaf: bool
    below: list["Tree"] = pydantic.Field(max_length=1)


Word = Annotated[str, pydantic.Field(max_length=12)]
FIELD_TYPES = [
    Word,
    Word | None,
    int,
    Annotated[float, pydantic.Field(gt=0, le=1)],
    Annotated[Kind, pydantic.Field(description="A reference with a sibling.")],
    Annotated[list[Word], pydantic.Field(max_length=2)],
    Annotated[dict[Kind, bool], pydantic.Field(max_length=2)],
    Annotated[Cat | Dog, pydantic.Field(discriminator="pet")],
    tuple[int, Kind],
    Literal[1, "two", None],
    datetime.date,
    uuid.UUID,
    Dog | None,
    Tree,
]


def draw_leaf(rng):
    low = rng.randint(-50, 50)
    return rng.choice(
        [
            {"type": "string", "maxLength": rng.randint(1, 16)},
            {"type": "string", "minLength": rng.randint(1, 4), "maxLength": rng.randint(4, 12)},
            {"type": "string", "pattern": rng.choice(PATTERNS)},
            {"type": "string", "format": rng.choice(["date", "time", "ipv4"])},
            {"type": ["string", "null"], "maxLength": 8},
            {"type": "integer"},
            {"type": "integer", "exclusiveMinimum": low, "maximum": low + rng.randint(1, 300)},
            {"type": "integer", "minimum": low, "maximum": low + 40, "multipleOf": rng.randint(2, 9)},
            {"type": "number"},
            {"type": "number", "minimum": low / 10, "exclusiveMaximum": low / 10 + rng.choice([0.25, 7])},
            {"type": "boolean"},
            {"enum": rng.sample([*WORDS, 1, 0.1, None, [1, {"a": "b"}]], 3)},
            {"type": "string", "enum": [*rng.sample(WORDS, 2), 7]},
            {"const": rng.choice(WORDS)},
        ]
    )


def draw_object(rng, depth, definitions):
    keys = rng.sample(KEYS, rng.randint(1, 4))
    return {
        "type": "object",
        "properties": {key: draw_value(rng, depth - 1, definitions) for key in keys},
        "required": [key for key in keys if rng.random() < 0.7],
        **rng.choice([{}, {"additionalProperties": False}, {"minProperties": 1}]),
    }


def draw_value(rng, depth, definitions):
    kind = rng.choice(["leaf", "leaf", "leaf", "object", "array", "anyOf", "$ref"]) if depth > 0 else "leaf"
    if kind == "leaf":
        return draw_leaf(rng)
    if kind == "object":
        return draw_object(rng, depth, definitions)
    inner = draw_value(rng, depth - 1, definitions)
    if kind == "array":
        return {"type": "array", "items": inner, "minItems": rng.randint(0, 1), "maxItems": rng.randint(1, 3)}
    if kind == "anyOf":
        return {"anyOf": [inner, draw_leaf(rng)]}
    name = f"part{len(definitions)}"
    definitions[name] = inner
    reference = {"$ref": f"#/$defs/{name}"}
    return rng.choice([reference, {"allOf": [reference]}])


def draw_schema(rng):
    if rng.random() < 0.25:
        names = rng.sample(["name", "kind", "age", "city", "title"], rng.randint(1, 4))
        fields = {name: (rng.choice(FIELD_TYPES), ...) for name in names}
        return pydantic.create_model("Drawn", **fields).model_json_schema()
    definitions = {}
    return draw_object(rng, 3, definitions) | {"$defs": definitions}


def ask(prompt, schema=None, **options):
    request = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 400, "seed": 1, "temperature": 0}
    if schema is not None:
        request["response_format"] = {"type": "json_schema", "json_schema": {"name": "drawn", "schema": schema}}
    return request | options


def draw_prompt(rng, for_json):
    """In the words that the small checkpoints were trained on."""
    name, animal = rng.choice(["Emil", "Hana", "Gus", "Zoë"]), rng.choice(["owl", "fox", "crab"])
    city, age = rng.choice(["Oslo", "Cairo", "東京"]), rng.randint(1, 99)
    if for_json:
        return f"Write JSON for {name} the {animal}, age {age}, from {city}."
    return rng.choice([f"Tell a short story about {name} the {animal} in {city}.", f"What is {age} plus 7?"])


def draw_cases(count):
    """Pairs of a schema and a request. The prompts of the even ones ask for JSON."""
    rng = random.Random(7)
    cases = []
    for index in range(count):
        schema = draw_schema(rng)
        sampling = rng.choice([{}, {}, {"temperature": 1}, {"temperature": 0.8, "top_p": 0.9}])
        cases.append((schema, ask(draw_prompt(rng, index % 2 == 0), schema, seed=index, **sampling)))
    return cases


def objects(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def calls_of(result):
    return [
        (call["function"]["name"], json.loads(call["function"]["arguments"])) for call in result.get("tool_calls", [])
    ]
