"""The text job's record, and its flags for the commands on a saved model."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from spirula.errors import SpirulaError
from spirula.files import PIPE, atomic_path
from spirula.tasks.jobs import Command, Eval, Figures, Job, Run
from spirula.tasks.text.options import FitText


@dataclass(kw_only=True)
class EvalText(Eval):
    def summarise(self, figures: Figures) -> str:
        line = (
            "Loss {loss:.4f} ({bits:.3f} bits, perplexity {perplexity:.2f}) over {tokens:,} tokens"
        )
        return line.format(**figures)


@dataclass(kw_only=True)
class RunText(Run):
    everyday = "prompt", "tokens", "temperature"

    prompt: str
    """The text to continue."""
    tokens: int | None = None
    """The number of tokens to sample. The default is 500."""
    temperature: float | None = None
    """The sampling temperature. With 0, the likeliest token is taken. The default is 0.8."""
    top_k: int | None = None
    """Sample only from this many of the likeliest tokens."""
    seed: int | None = None
    """Seed the sampling, so that the text can be reproduced."""

    def call(self, run: Callable[..., Iterator[str]], model: Any) -> None:
        if self.data is not None:
            raise SpirulaError("A language model takes no input file, only --prompt TEXT.")

        def pieces() -> Iterator[str]:
            return itertools.chain([self.prompt], run(model, **self.own_flags()), ["\n"])

        if self.out is None or self.out == PIPE:
            for piece in pieces():
                print(piece, end="", flush=True)
            return
        with (
            atomic_path(self.out, self.overwrite, sources=self.model.iterdir()) as path,
            # A prompt from the command line need not be valid text.
            path.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.writelines(pieces())


JOB = Job(
    name="text",
    model="LanguageModel",
    fit=Command(FitText, "fit.fit_text"),
    eval=Command(EvalText, "use.evaluate_text"),
    run=Command(RunText, "use.generate"),
    predict="use.predict_text",
)
