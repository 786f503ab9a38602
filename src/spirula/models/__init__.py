"""Stacks of layers, and their folders on disk."""

from spirula.models.block import Block, FeedForward, HyenaBlock
from spirula.models.classifier import BankClassifier, Classifier
from spirula.models.embeddings import ConvEmbedding, PixelEmbedding, ResNetEmbedding
from spirula.models.few_shot import FewShotModel
from spirula.models.few_shot_classifier import FewShotClassifier
from spirula.models.few_shot_regressor import FewShotRegressor
from spirula.models.folder import load, save
from spirula.models.language import LanguageModel
from spirula.models.policy import Policy
from spirula.models.signal import SignalModel
from spirula.models.snail import SNAIL

__all__ = [
    "SNAIL",
    "BankClassifier",
    "Block",
    "Classifier",
    "ConvEmbedding",
    "FeedForward",
    "FewShotClassifier",
    "FewShotModel",
    "FewShotRegressor",
    "HyenaBlock",
    "LanguageModel",
    "PixelEmbedding",
    "Policy",
    "ResNetEmbedding",
    "SignalModel",
    "load",
    "save",
]
