"""Text to tokens. Users' text can never become a special token."""

import functools
import json
import re
from collections.abc import Sequence

import tokenizers

from pmvla_jax.errors import InputError, blaming
from pmvla_jax.formats import qwen
from pmvla_jax.formats.model_spec import ModelSpec

MAX_CHARACTERS = 10_000
_SLOT = "{instruction}"


def normalise_instruction(text: str) -> str:
    text = text.strip()
    if not text:
        return text
    return text[0].upper() + text[1:] + ("" if text[-1] in ".!?" else ".")


class Prompter:
    """Builds Qwen's chat turns, with one `<|image_pad|>` for each view."""

    def __init__(self, spec: ModelSpec):
        self._format = spec.prompt
        thinking = spec.prompt.thinking
        self._thinking = qwen.thinks_by_default(spec.qwen_files) if thinking is None else thinking

        # The tokenizer loses its added tokens, which only the templates can then place.
        document = qwen.document(spec.qwen_files, "tokenizer.json")
        with blaming("tokenizer.json", Exception):
            self._ids = {token["content"]: token["id"] for token in document["added_tokens"]}
            plain: dict = document | {"added_tokens": [], "padding": None, "truncation": None}
            self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(plain))
            self.padding, self.image, self.turn_end = (
                self._ids[t] for t in (qwen.PADDING, qwen.IMAGE, qwen.TURN_END)
            )
        self._markers = re.compile(f"({'|'.join(map(re.escape, sorted(self._ids, key=len, reverse=True)))})")
        self.action_ids = qwen.action_token_ids(spec.qwen_files)
        self._turn = functools.lru_cache(4096)(self._build_turn)
        self._split = functools.cache(self._split_template)

    def task(self, instruction: str, views: int, has_pointmap: bool) -> tuple[int, ...]:
        instruction = checked_text(instruction)
        if self._format.normalise:
            instruction = normalise_instruction(instruction)
        return self._turn(self._format.template, instruction, views, has_pointmap, self._thinking)

    def question(self, question: str, views: int, has_pointmap: bool) -> tuple[int, ...]:
        return self._turn(_SLOT, checked_text(question).strip(), views, has_pointmap, False)

    def answer(self, text: str) -> list[int]:
        return [*self._encode(checked_text(text).strip()), self.turn_end]

    def decode(self, ids: Sequence[int]) -> str:
        """Added tokens are left out."""
        return self._tokenizer.decode(list(ids))

    def _build_turn(
        self, template: str, text: str, views: int, has_pointmap: bool, thinking: bool
    ) -> tuple[int, ...]:
        opening = f"{qwen.TURN_START}user\n" + (qwen.VISION_START + qwen.IMAGE + qwen.VISION_END) * views
        parts = self._split(opening + template + self._format.origin_tag * has_pointmap)
        parts = [part.replace(_SLOT, text) if isinstance(part, str) else part for part in parts]
        parts[-1] = str(parts[-1]).rstrip()
        closing = f"{qwen.TURN_END}\n{qwen.TURN_START}assistant\n<think>\n" + (
            "" if thinking else "\n</think>\n\n"
        )
        return tuple(
            token
            for part in (*parts, *self._split(closing))
            for token in (self._encode(part) if isinstance(part, str) else [part])
        )

    def _split_template(self, template: str) -> list[str | int]:
        """Text and the ids of added tokens, in turn, beginning and ending with text."""
        return [
            self._ids[part] if index % 2 else part for index, part in enumerate(self._markers.split(template))
        ]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids if text else []


def checked_text(text: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"An instruction or question has to be text, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"The text has {len(text)} characters; the limit is {MAX_CHARACTERS}.")
    with blaming("The text is not valid Unicode", UnicodeError):
        text.encode()
    return str(text)
