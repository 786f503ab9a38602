"""Using a language model: scoring it on a file, and sampling from it."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from spirula.data.tokens import Ids, decode, encode, read_tokens
from spirula.errors import SpirulaError, check_between, check_count
from spirula.models import LanguageModel
from spirula.models.folder import Location, open_as
from spirula.stream import Stream

_LOGITS, _MOST_TOKENS = 1 << 24, 8192  # at a time


def _allowing(*spans: range) -> NDArray[np.float32]:
    """(256,): what to add to a byte model's logits, so that only these bytes can be drawn."""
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


def evaluate_text(model: nn.Module | Location, data: Location) -> dict[str, Any]:
    """The mean loss in nats of each token but the first, read in windows of the model's context."""
    model = open_as(LanguageModel, model).eval()
    ids = read_tokens(Path(data), model.tokenizer, model.vocabulary)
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
    """(windows, context), with zeros past the end of the text."""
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


def generate(
    model: nn.Module | Location,
    prompt: str,
    *,
    tokens: int = 500,
    temperature: float = 0.8,
    top_k: int | None = None,
    seed: int | None = None,
) -> Iterator[str]:
    """The text that follows `prompt`, in pieces as they are drawn.

    Temperature 0 takes the likeliest token. The prompt is read in blocks, and each token
    after it takes the same time and no more memory. A model of bytes draws only valid UTF-8, and
    takes up to three more tokens to finish its last character.
    """
    model = open_as(LanguageModel, model)
    check_count("tokens", tokens, 0)
    check_between("temperature", temperature, 0, 100)
    top_k = min(
        model.vocabulary, model.vocabulary if top_k is None else check_count("top_k", top_k)
    )
    random = np.random.default_rng(None if seed is None else check_count("seed", seed, 0))
    if not (ids := encode(prompt, model.tokenizer)):
        raise SpirulaError("The prompt is empty. The model needs at least one token to go on from.")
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
