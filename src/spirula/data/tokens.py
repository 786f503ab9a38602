"""Text as token ids. Bytes and .npy files are memory-mapped, so they may be larger than memory."""

import codecs
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spirula.data.text_files import read_text, split_lines
from spirula.errors import SpirulaError, require
from spirula.files import system_errors

Ids = NDArray[Any]
_BLOCK = 1 << 22


def read_tokens(path: Path, tokenizer: str, vocabulary: int | None = None) -> Ids:
    """`tokenizer` is a language model's. Every id is checked against `vocabulary`."""
    if (path.suffix.lower() == ".npy") != (tokenizer == "ids"):
        wanted = "token ids in an .npy file" if tokenizer == "ids" else "text"
        raise SpirulaError(f"This model reads {wanted}, and {path} is not that.")
    with system_errors("read", path):
        if not path.stat().st_size:
            raise SpirulaError(f"{path} is empty.")
        if tokenizer == "bytes":
            return np.memmap(path, np.uint8, "r")
        ids = _map_ids(path) if tokenizer == "ids" else _tokenize(path, _load(tokenizer))
    for start in range(0, len(ids), _BLOCK):
        block = ids[start : start + _BLOCK]
        if len(wrong := np.flatnonzero((block < 0) | (block >= (vocabulary or 2**24)))):
            raise SpirulaError(
                f"Token {start + wrong[0]} of {path} is {block[wrong[0]]}, and ids must be from 0 "
                f"to {(vocabulary or 2**24) - 1}."
            )
    return ids


def find_tokenizer(source: str) -> tuple[str, int]:
    """The text of a tokenizer.json, from a file or a name on Hugging Face, and its vocabulary."""
    library = require("tokenizers", "text").Tokenizer
    try:
        is_file = source.endswith(".json")
        found = library.from_file(source) if is_file else library.from_pretrained(source)
        if hasattr(found, "compile"):
            found.padding = found.truncation = None
        else:
            found.no_padding()
            found.no_truncation()
        vocabulary = max(_load(found.to_str()).get_vocab().values()) + 1
    except Exception as error:  # the library raises bare exceptions
        raise SpirulaError(f"Cannot load the tokenizer {source}: {error}") from error
    return found.to_str(), vocabulary


def encode(text: str, tokenizer: str) -> list[int]:
    if tokenizer == "bytes":
        return list(text.encode(errors="surrogateescape"))
    if tokenizer != "ids":
        return list(_load(tokenizer).encode(text, add_special_tokens=False).ids)
    words = text.replace(",", " ").split()
    if not all(word.isdecimal() and len(word) < 10 for word in words):
        raise SpirulaError(
            "This model reads token ids, so its prompt is numbers, such as '4 17 2'."
        )
    return list(map(int, words))


def decode(ids: Iterable[int], tokenizer: str, prompt: list[int]) -> Iterator[str]:
    """The text that follows a prompt, in pieces, each as soon as its characters are whole."""
    if tokenizer == "bytes":
        return codecs.iterdecode((bytes([token]) for token in ids), "utf-8", "replace")
    if tokenizer == "ids":
        return (f" {token}" for token in ids)
    loaded = _load(tokenizer)
    if hasattr(loaded, "decode_stream"):
        step = loaded.decode_stream(prompt).step
    else:
        step = partial(require("tokenizers", "text").decoders.DecodeStream(prompt).step, loaded)
    return (step(token) or "" for token in ids)


def _load(tokenizer: str) -> Any:
    """Version 1 of the library must compile a tokenizer, and transformers needs version 0."""
    library = require("tokenizers", "text")
    try:
        loaded = library.Tokenizer.from_str(tokenizer)
    except Exception as error:  # the library raises bare exceptions
        raise SpirulaError(
            f"tokenizers {library.__version__} cannot load this model's tokenizer ({error}). "
            'One that version 1 saved needs version 1: pip install "tokenizers>=1".'
        ) from error
    return loaded.compile() if hasattr(loaded, "compile") else loaded


def _map_ids(path: Path) -> Ids:
    try:
        ids: Ids = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise SpirulaError(f"{path} is damaged, or is not an .npy file of numbers.") from error
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise SpirulaError(f"{path} must be one row of whole numbers, not {ids.dtype} {ids.shape}.")
    return ids


def _tokenize(path: Path, tokenizer: Any) -> Ids:
    """Line by line, into a temporary file."""
    with tempfile.TemporaryFile() as file:
        for text in read_text(path):
            lines = list(split_lines(text))
            encoded = tokenizer.encode_batch(lines, add_special_tokens=False)
            np.fromiter(itertools.chain(*(line.ids for line in encoded)), np.int32).tofile(file)
        if not file.tell():
            raise SpirulaError(f"{path} is empty: it has no tokens.")
        return np.memmap(file, np.int32, "r")
