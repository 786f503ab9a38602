"""Text as token ids. Bytes and .npy files are memory-mapped, so they may be larger than memory."""

import codecs
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spirula.data.in_memory import InMemory, Source, as_source, to_numbers
from spirula.data.text_files import read_text, split_lines, whole_lines
from spirula.errors import SpirulaError, require
from spirula.files import system_errors

Ids = NDArray[Any]
_BLOCK = 1 << 22
_LONGEST_NAME = 255


def text_source(data: object, name: str = "the data") -> Source:
    """Return a file's path, or else text as bytes or token ids as an array.

    A string is a path unless it has a line break or is too long to be a file's name, so that a
    mistyped name is never taken for text. A list of strings is text, with one line for each.
    """
    if isinstance(data, str) and ("\n" in data or len(data) > _LONGEST_NAME):
        data = data if os.path.exists(data) else [data]  # noqa: PTH110 (Path.exists would raise)
    source = as_source(data, name)
    if isinstance(source, Path) or isinstance(value := source.value, bytes):
        return source
    if isinstance(value, bytearray | memoryview):
        return InMemory(source.name, bytes(value))
    is_listed = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    is_listed |= hasattr(value, "to_list")
    if is_listed and len(value) and all(isinstance(line, str) for line in value):
        return InMemory(source.name, "\n".join(value).encode(errors="replace"))
    return InMemory(source.name, _checked_ids(to_numbers(value, source), source))


def holds_ids(source: Source) -> bool:
    """Whether the result of `text_source` is token ids, and not text."""
    if isinstance(source, Path):
        return source.suffix.lower() == ".npy"
    return not isinstance(source.value, bytes)


def read_tokens(path: Source, tokenizer: str, vocabulary: int | None = None) -> Ids:
    """Read the result of `text_source` as a model with this tokenizer and vocabulary needs it."""
    if holds_ids(path) != (tokenizer == "ids"):
        wanted = "token ids, in an array or an .npy file" if tokenizer == "ids" else "text"
        raise SpirulaError(f"This model reads {wanted}, and {path} is not that.")
    ids = _read_file(path, tokenizer) if isinstance(path, Path) else _read_memory(path, tokenizer)
    if tokenizer == "bytes":
        return ids
    for start in range(0, len(ids), _BLOCK):
        block = ids[start : start + _BLOCK]
        if len(wrong := np.flatnonzero((block < 0) | (block >= (vocabulary or 2**24)))):
            raise SpirulaError(
                f"Token {start + wrong[0]} of {path} is {block[wrong[0]]}, and ids must be from 0 "
                f"to {(vocabulary or 2**24) - 1}."
            )
    return ids


def _read_file(path: Path, tokenizer: str) -> Ids:
    with system_errors("read", path):
        if not path.stat().st_size:
            raise SpirulaError(f"{path} is empty.")
        if tokenizer == "bytes":
            return np.memmap(path, np.uint8, "r")
        return _map_ids(path) if tokenizer == "ids" else _tokenize(path, read_text(path), tokenizer)


def _read_memory(source: InMemory, tokenizer: str) -> Ids:
    value = source.value
    if not len(value):
        raise SpirulaError(f"There is no text in {source}.")
    if tokenizer in ("bytes", "ids"):
        return np.frombuffer(value, np.uint8) if tokenizer == "bytes" else np.asarray(value)
    pieces = (value[first : first + _BLOCK] for first in range(0, len(value), _BLOCK))
    return _tokenize(source, whole_lines(codecs.iterdecode(pieces, "utf-8", "replace")), tokenizer)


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
    return _checked_ids(ids, path)


def _checked_ids(ids: Ids, source: Source) -> Ids:
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise SpirulaError(
            f"The token ids in {source} must be one row of whole numbers, not {ids.dtype} of shape "
            f"{ids.shape}."
        )
    return ids


def _tokenize(path: Source, texts: Iterable[str], tokenizer: str) -> Ids:
    """Encode the text line by line into a temporary file, which has no name and is mapped."""
    loaded = _load(tokenizer)
    with tempfile.TemporaryFile() as file:
        for text in texts:
            lines = list(split_lines(text))
            encoded = loaded.encode_batch(lines, add_special_tokens=False)
            np.fromiter(itertools.chain(*(line.ids for line in encoded)), np.int32).tofile(file)
        if not file.tell():
            raise SpirulaError(f"{path} is empty: it has no tokens.")
        return np.memmap(file, np.int32, "r")
