"""Using a language model: scoring it on a file, and sampling from it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from spirula.data.tokens import Ids, decode, encode, read_tokens, text_source
from spirula.errors import SpirulaError, check_between, check_count
from spirula.models import LanguageModel
from spirula.models.folder import Location, open_as
from spirula.stream import Stream

_LOGITS, _MOST_TOKENS = 1 << 24, 8192  # the most that are computed at a time


def _allowing(*spans: range) -> NDArray[np.float32]:
    """A mask of shape (256,) to add to the logits, so that only these bytes can be sampled."""
    is_allowed = [any(byte in span for span in spans) for byte in range(256)]
    return np.where(is_allowed, 0, -np.inf).astype(np.float32)


# Well-formed UTF-8, as in RFC 3629. Four first bytes narrow the range of the second.
_FIRST_BYTE = _allowing(range(0x80), range(0xC2, 0xF5))
_LATER_BYTE = _allowing(range(0x80, 0xC0))
_AFTER = {
    0xE0: _allowing(range(0xA0, 0xC0)),
    0xED: _allowing(range(0x80, 0xA0)),
    0xF0: _allowing(range(0x90, 0xC0)),
    0xF4: _allowing(range(0x80, 0x90)),
}


def evaluate_text(model: nn.Module | Location, data: Any) -> dict[str, Any]:
    """Score a language model on every token but the first, in windows as long as its context.

    Args:
        model: A `LanguageModel`, or its folder.
        data: Text or token ids, in any form that `fit_text` takes.

    Returns:
        The mean "loss" per token in nats, the same in "bits", the "perplexity", and the number of
        "tokens" scored.
    """
    model, data = open_as(LanguageModel, model).eval(), text_source(data)
    ids = read_tokens(data, model.tokenizer, model.vocabulary)
    if len(ids) < 2:
        raise SpirulaError(f"{data} has one token, so there is nothing to predict.")
    loss, count = score(model, ids, range(0, len(ids) - 1, model.context)).tolist()
    mean = loss / count
    return {
        "loss": mean,
        "bits": mean / math.log(2),
        "perplexity": math.exp(mean),
        "tokens": int(count),
    }


def token_losses(model: Any, ids: Ids, starts: Sequence[int]) -> Tensor:
    """Each token's loss, of shape (windows, context), with zeros past the end of the text."""
    places = np.asarray(starts)[:, None] + np.arange(min(model.context + 1, len(ids)))
    windows = np.where(places < len(ids), ids[places.clip(max=len(ids) - 1)].astype(np.int64), -100)
    tokens = torch.from_numpy(windows).to(model.embed.weight.device, non_blocking=True)
    logits = model(tokens[:, :-1].clamp(min=0)).float()
    losses = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
    return losses.view(len(places), -1)


@torch.no_grad()
def score(model: Any, ids: Ids, starts: range) -> Tensor:
    """The summed loss of the windows at `starts`, and their count of tokens."""
    size = max(1, min(_MOST_TOKENS, _LOGITS // model.vocabulary) // model.context)
    sums = torch.zeros(2, dtype=torch.float64)
    for first in range(0, len(starts), size):
        batch = starts[first : first + size]
        sums[0] += token_losses(model, ids, batch).sum().item()
        sums[1] += sum(min(model.context, len(ids) - 1 - start) for start in batch)
    return sums


def predict_text(
    model: nn.Module | Location,
    prompt: Any,
    *,
    tokens: int = 500,
    temperature: float = 0.8,
    top_k: int | None = None,
    seed: int | None = None,
) -> str | NDArray[np.int64]:
    """Sample the continuation of a prompt, and return it whole.

    Args:
        model: A `LanguageModel`, or its folder.
        prompt: A string or, for a model of token ids, a sequence of ids.
        tokens: The number of tokens to sample.
        temperature: 0 always takes the likeliest token, and 1 samples the model's distribution.
        top_k: If given, only this many of the likeliest tokens can be sampled.
        seed: The same seed gives the same result. By default, each call differs.

    Returns:
        The text that follows the prompt or, if the prompt was ids, an array of shape (tokens,).
    """
    model, is_text = open_as(LanguageModel, model), isinstance(prompt, str)
    if not is_text:
        if model.tokenizer != "ids":
            raise SpirulaError(f"The prompt must be a string, not a {type(prompt).__name__}.")
        ids = read_tokens(text_source(prompt, "the prompt"), "ids", model.vocabulary)
        prompt = " ".join(map(str, ids.tolist()))
    pieces = generate(model, prompt, tokens=tokens, temperature=temperature, top_k=top_k, seed=seed)
    return "".join(pieces) if is_text else np.array(list(map(int, pieces)), np.int64)


def generate(
    model: nn.Module | Location,
    prompt: str,
    *,
    tokens: int = 500,
    temperature: float = 0.8,
    top_k: int | None = None,
    seed: int | None = None,
) -> Iterator[str]:
    """Sample the continuation of a prompt, and yield it piece by piece.

    Each token takes the same time and no more memory, however long the text is. A model of bytes
    samples only valid UTF-8, and takes up to three more tokens to finish its last character.

    Args:
        model: A `LanguageModel`, or its folder.
        prompt: The text to continue. For a model of token ids, it is numbers such as "4 17 2".
        tokens: The number of tokens to sample.
        temperature: 0 always takes the likeliest token, and 1 samples the model's distribution.
        top_k: If given, only this many of the likeliest tokens can be sampled.
        seed: The same seed gives the same text. By default, each call differs.

    Returns:
        An iterator over strings, each given as soon as its characters are complete.
    """
    model = open_as(LanguageModel, model)
    if not isinstance(prompt, str):
        raise SpirulaError(f"The prompt must be a string, not a {type(prompt).__name__}.")
    check_count("tokens", tokens, 0)
    check_between("temperature", temperature, 0, 100)
    top_k = min(
        model.vocabulary, model.vocabulary if top_k is None else check_count("top_k", top_k)
    )
    random = np.random.default_rng(None if seed is None else check_count("seed", seed, 0))
    if not (ids := encode(prompt, model.tokenizer)):
        raise SpirulaError("The prompt is empty. The model needs at least one token to continue.")
    stream, size = Stream(model), max(1, min(_MOST_TOKENS, _LOGITS // model.vocabulary))
    for first in range(0, len(ids), size):
        last = stream.chunk(np.array([ids[first : first + size]]))[0, -1]

    def drawn(logits: NDArray[Any]) -> Iterator[int]:
        for _ in range(tokens):
            yield (token := _draw(logits, temperature, top_k, random))
            logits = stream.step(np.array([token]))[0]

    def drawn_as_utf8(logits: NDArray[Any]) -> Iterator[int]:
        count, mask, due = 0, _FIRST_BYTE, 0  # `due` bytes of the character are still to come
        while count < tokens or due:
            yield (byte := _draw(logits + mask, temperature, top_k, random))
            due = due - 1 if due else (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0)
            count, mask = count + 1, _AFTER.get(byte, _LATER_BYTE) if due else _FIRST_BYTE
            logits = stream.step(np.array([byte]))[0]

    is_bytes = model.tokenizer == "bytes" and model.vocabulary == 256
    return decode((drawn_as_utf8 if is_bytes else drawn)(last), model.tokenizer, ids)


def _draw(logits: NDArray[Any], temperature: float, top_k: int, random: np.random.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    weights = np.exp((logits - logits.max()).astype(np.float64) / temperature)
    if top_k < len(logits):
        weights[np.argpartition(logits, -top_k)[:-top_k]] = 0
    bounds = weights.cumsum()
    return int(bounds.searchsorted(random.random() * bounds[-1], "right"))
