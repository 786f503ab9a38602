"""The options of `fit text`, which are also its flags."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from tyro.conf import Positional

from spirula.errors import (
    check_count,
    check_number,
)
from spirula.training.options import Data, Settings, StackTraining

PRESETS: dict[str | None, Settings] = {
    None: {
        **{"width": 128, "blocks": 4, "state_size": 16, "context": 256, "batch_size": 16},
        **{"dropout": 0.0, "optimizer": "soap", "learning_rate": 0.005, "weight_decay": 0.3},
    },
    # The sizes are the paper's. It leaves the rest to Hyena's recipe, so those are our choices.
    "wikitext-103": {
        **{"width": 768, "blocks": 12, "state_size": 64, "context": 1024, "batch_size": 16},
        **{"dropout": 0.1, "optimizer": "adamw", "learning_rate": 0.001, "weight_decay": 0.25},
        **{"epochs": 100, "tokenizer": "openai-community/gpt2"},
    },
}


@dataclass
class FitText(StackTraining):
    """Train a language model, which predicts and generates text."""

    everyday = "validation", "tokenizer"

    data: Positional[Data]
    """A text file, which is read as bytes by default, or an .npy file of token ids."""
    validation: float | Path = 0.1
    """Select the best weights on this fraction at the end of the data, or on this file."""
    preset: Literal["wikitext-103"] | None = None
    """Use the RTF paper's model. The data is then the folder of wiki.train.raw."""
    tokenizer: str | None = None
    """Tokenize the text with this tokenizer.json file, or that of this Hugging Face model."""
    vocabulary: int | None = None
    """The vocabulary size for token ids. The default is one more than the largest id."""
    context: int | None = None
    """The number of tokens in a training sequence."""

    def with_preset(self) -> Self:
        return self.filled_from(PRESETS, self.preset)

    def check(self) -> None:
        super().check()
        check_count("context", self.context, (self.state_size or 0) + 1)
        if isinstance(self.validation, int | float):
            check_number("validation", self.validation, 0, 0.5)
        if self.vocabulary is not None:
            check_count("vocabulary", self.vocabulary, 2, most=2**24)
