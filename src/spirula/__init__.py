"""Sequence models that train in parallel and then run as an exact, real-time stream."""

from typing import TYPE_CHECKING

from spirula.errors import SpirulaError
from spirula.lazy import lazy_names

if TYPE_CHECKING:
    from spirula.layers import (
        RTF,
        AttentionBlock,
        CausalConv1d,
        DenseBlock,
        Layer,
        Sequential,
        TCBlock,
        detach_state,
        reset_rows,
        select_rows,
    )
    from spirula.models import (
        SNAIL,
        Classifier,
        FewShotModel,
        LanguageModel,
        Policy,
        SignalModel,
        load,
        save,
    )
    from spirula.ops import backend
    from spirula.stream import Stream, export_c, export_lv2, export_onnx
    from spirula.tasks.few_shot.learner import Learner
    from spirula.tasks.policy.agent import Agent

__version__ = "0.3.0"
__all__ = [
    "RTF",
    "SNAIL",
    "Agent",
    "AttentionBlock",
    "CausalConv1d",
    "Classifier",
    "DenseBlock",
    "FewShotModel",
    "LanguageModel",
    "Layer",
    "Learner",
    "Policy",
    "Sequential",
    "SignalModel",
    "SpirulaError",
    "Stream",
    "TCBlock",
    "backend",
    "detach_state",
    "export_c",
    "export_lv2",
    "export_onnx",
    "load",
    "reset_rows",
    "save",
    "select_rows",
]


__getattr__ = lazy_names(
    __name__, "ops", "layers", "models", "stream", "tasks.few_shot.learner", "tasks.policy.agent"
)


def __dir__() -> list[str]:
    return __all__
