"""The papers' settings. A preset fills in the options that the user leaves out."""

from typing import Any

Settings = dict[str, Any]

FEW_SHOT: dict[str, Settings] = {
    "drawings": {"embedding": "conv", "image_size": 28, "turns": True},
    "mini-imagenet": {"embedding": "resnet", "image_size": 84, "turns": False, "stack": "paper"},
}

_PAPER = {
    **{"blocks": 6, "frame": 1, "norm": "batch", "init": "zeros", "crop": 0.0, "gain": 0.0},
    **{"optimizer": "adamw", "warmup": 0.1, "smoothing": 0.0},
}
_COLUMNS = (
    *("width", "state_size", "num_a", "prenorm", "dropout", "batch_size", "epochs"),
    *("learning_rate", "weight_decay", "filter_learning_rate", "filter_weight_decay"),
)
_ROWS = {
    "listops": (256, 4, 1, False, 0.0, 32, 40, 0.002, 0.07, 0.002, 0.07),
    "text": (256, 4, 1, True, 0.1, 16, 32, 0.005, 0.05, 0.001, 0.0),
    "retrieval": (256, 4, 1, True, 0.0, 64, 20, 0.002, 0.0, 1e-5, 0.0),
    "image": (512, 64, 1, False, 0.1, 50, 200, 0.006, 0.05, 0.005, 0.05),
    "pathfinder": (256, 64, None, True, 0.1, 64, 200, 0.002, 0.05, 0.002, 0.05),
    "path-x": (256, 2048, None, True, 0.1, 16, 50, 0.001, 0.025, 0.001, 0.0),
    "speech-commands": (128, 64, 2, True, 0.0, 16, 40, 0.01, 0.05, 0.001, 0.0),
}
CLASSIFY: dict[str | None, Settings] = {
    name: {**_PAPER, **dict(zip(_COLUMNS, row, strict=True))} for name, row in _ROWS.items()
}
CLASSIFY["speech-commands"]["warmup"] = 0.005  # 1,000 steps of the 40 epochs
CLASSIFY[None] = {  # the rest depends on the data
    **{"blocks": 4, "norm": "batch", "prenorm": True, "dropout": 0.0, "smoothing": 0.1},
    **{"optimizer": "soap", "learning_rate": 0.01, "warmup": 0.05},
    **{"weight_decay": 0.05, "filter_weight_decay": 0.05},
}

TEXT: dict[str | None, Settings] = {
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

_KNOWN_TASK = {"passes": 1, "discount": 1.0, "learning_rate": 0.004}
POLICY: dict[str | None, Settings] = {
    "bandit": {
        **{"stack": "tc(32) mlp(64)", "critic_stack": "linear(16) tc(8) mlp(16)", **_KNOWN_TASK},
        **{"state_size": 1, "gae_lambda": 0.5, "entropy": 0.05},
    },
    "mdp": {
        **{"stack": "attention(16, 16) mlp(48)", "critic_stack": "linear(16) tc(8)", **_KNOWN_TASK},
        **{"state_size": 2, "gae_lambda": 0.85, "entropy": 0.03},
    },
    None: {
        **{"stack": "linear(32) tc(32) tc(32) attention(32, 32)", "state_size": 2, "passes": 4},
        **{"discount": 0.99, "gae_lambda": 0.95, "entropy": 0.01, "learning_rate": 0.002},
    },
}
