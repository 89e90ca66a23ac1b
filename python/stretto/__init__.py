"""Inference for language models that produce many tokens per forward pass.

model = stretto.load("HuggingFaceTB/SmolLM2-135M-Instruct")
print(model.generate("What is a stretto?", max_tokens=64).text)
"""

from . import _core
from ._engine import Engine, Stream, load
from ._types import BusyError, DraftFrame, DraftSpan, Error, Event, InvalidArgumentError, Result, ToolCall

__version__: str = _core.version()

__all__ = [
    "BusyError",
    "DraftFrame",
    "DraftSpan",
    "Engine",
    "Error",
    "Event",
    "InvalidArgumentError",
    "Result",
    "Stream",
    "ToolCall",
    "load",
]
