"""FAST action tokens (Pertsch et al., 2025): a cosine transform over time, rounded, then byte pairs."""

import os
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import tokenizers
from jaxtyping import Float, Int
from scipy import fft
from tokenizers import decoders, models, pre_tokenizers, trainers

from pmvla_jax.errors import InputError, blaming
from pmvla_jax.formats.documents import json_bytes
from pmvla_jax.formats.locations import locate
from pmvla_jax.formats.qwen import document

Chunk = Float[np.ndarray, "horizon dims"]

FILE_NAMES = ("tokenizer.json", "processor_config.json")
_FIRST_SURROGATE = 0xD800  # Coefficients are code points, and text cannot hold these.


class MalformedActionTokens(InputError):
    """The tokens do not describe a chunk of the expected shape."""


class ActionTokenizer:
    def __init__(self, files: Mapping[str, bytes]):
        with blaming("The action tokenizer", Exception):
            settings = document(files, "processor_config.json")
            self._scale, self._lowest = settings["scale"], settings["min_token"]
            self._merges = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
        self.size: int = self._merges.get_vocab_size()

    def encode(self, chunk: Chunk) -> list[int]:
        """`chunk` is scaled to about [-1, 1]."""
        if not np.isfinite(chunk).all():
            raise InputError("Actions hold NaN or infinity.")
        return self._merges.encode(_text(_coefficients(chunk, self._scale) - self._lowest)).ids

    def decode(self, tokens: Sequence[int], horizon: int, dims: int) -> Chunk:
        if any(not 0 <= token < self.size for token in tokens):
            raise MalformedActionTokens("The sequence holds a token that is not an action token.")
        text = self._merges.decode(list(tokens))
        if "\ufffd" in text:
            raise MalformedActionTokens("The action tokens cut a coefficient in half.")
        if len(text) != horizon * dims:
            raise MalformedActionTokens(
                f"The action tokens give {len(text)} coefficients, not {horizon} x {dims}."
            )
        coefficients = np.array([ord(character) for character in text]) + self._lowest
        return fft.idct(coefficients.reshape(horizon, dims) / self._scale, axis=0, norm="ortho")


def read_files(source: str | os.PathLike) -> dict[str, bytes]:
    """A vocabulary's files, by folder or hub id. The Python file beside them is neither fetched nor run."""
    folder = locate(source, "model", only=FILE_NAMES)
    with blaming(source, OSError):
        return {name: (folder / name).read_bytes() for name in FILE_NAMES}


def fit_files(chunks: Iterable[Chunk], size: int, scale: int = 10) -> dict[str, bytes]:
    """Fits a vocabulary of at most `size` tokens. Any chunk within [-1, 1] then encodes without clamping."""
    chunks = list(chunks)
    coefficients = [_coefficients(chunk, scale) for chunk in chunks]
    reach = int(np.ceil(scale * np.sqrt(max(len(chunk) for chunk in chunks))))
    lowest = min(-reach, *(int(values.min()) for values in coefficients))
    merges = tokenizers.Tokenizer(models.BPE())
    merges.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    merges.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if size < len(alphabet):
        raise InputError(f"An action vocabulary needs at least {len(alphabet)} tokens, one for each byte.")
    trainer = trainers.BpeTrainer(
        vocab_size=size, min_frequency=2, initial_alphabet=alphabet, show_progress=False
    )
    merges.train_from_iterator((_text(values - lowest) for values in coefficients), trainer)
    settings = {"scale": scale, "min_token": lowest, "vocab_size": merges.get_vocab_size()}
    return {"tokenizer.json": merges.to_str().encode(), "processor_config.json": json_bytes(settings)}


def _coefficients(chunk: Chunk, scale: float) -> Int[np.ndarray, "horizon*dims"]:
    return np.rint(fft.dct(chunk, axis=0, norm="ortho") * scale).astype(np.int64).ravel()


def _text(shifted: Int[np.ndarray, "n"]) -> str:
    return "".join(map(chr, np.clip(shifted, 0, _FIRST_SURROGATE - 1).tolist()))
