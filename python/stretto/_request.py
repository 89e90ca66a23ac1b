"""From Python's values to the JSON of a request."""

import base64
import io
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from ._types import InvalidArgumentError


@runtime_checkable
class _Image(Protocol):
    """A PIL image, known by its methods so that Pillow need not be installed."""

    def getbands(self) -> tuple[str, ...]: ...

    def save(self, fp: Any) -> None: ...


# A user's message, as text, a PIL image, or a list of those; or a list of messages.
Chat = str | Sequence[Any] | _Image


def _is_image(value: Any) -> bool:
    return isinstance(value, _Image)


def _image_part(image: Any) -> dict[str, Any]:
    from PIL import ImageOps

    file = io.BytesIO()
    ImageOps.exif_transpose(image).convert("RGB").save(file, "PNG", compress_level=1)
    return {
        "type": "image_url",
        "image_url": {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()},
    }


def _part(part: Any) -> Any:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    # transformers' form of an image part holds the picture under "image".
    image = part.get("image") if isinstance(part, Mapping) else part
    return _image_part(image) if _is_image(image) else part


def _message(message: Any) -> Any:
    if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
        return {**message, "content": [_part(part) for part in message["content"]]}
    return message


def _plain(value: Any) -> Any:
    """Paths, other mappings, Pydantic's models, and NumPy's and PyTorch's numbers and arrays, as JSON can hold them."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, type):
        if hasattr(value, "model_json_schema"):
            return value.model_json_schema()
        raise TypeError(f"the class {value.__name__} is not a Pydantic model")
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a value of type {type(value).__name__} cannot be an option")


def to_json(fields: Mapping[str, Any]) -> str:
    try:
        return json.dumps(fields, default=_plain, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(str(error)) from None


def make_request(chat: Chat | None, options: Mapping[str, Any]) -> str:
    fields = dict(options)
    if chat is not None:
        if "messages" in fields:
            raise InvalidArgumentError("the messages were given twice")
        if _is_image(chat):
            chat = [chat]
        is_content = isinstance(chat, str) or (isinstance(chat, Sequence) and any(map(_is_image, chat)))
        fields["messages"] = [{"role": "user", "content": chat}] if is_content else chat
    if isinstance(fields.get("messages"), list | tuple):
        fields["messages"] = [_message(message) for message in fields["messages"]]
    if isinstance(bias := fields.get("logit_bias"), Mapping):  # JSON's keys cannot be NumPy's or PyTorch's integers.
        fields["logit_bias"] = {token.item() if hasattr(token, "item") else token: add for token, add in bias.items()}
    if isinstance(model := fields.get("response_format"), type):
        fields["response_format"] = {"type": "json_schema", "json_schema": {"name": model.__name__, "schema": model}}
    return to_json(fields)
