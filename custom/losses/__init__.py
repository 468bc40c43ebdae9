"""Transfer losses: each maps (source encoder's `Encodings`, target encoder's `Encodings`) to a scalar."""

from custom.losses.cdrs import CDRSLoss
from custom.losses.contrastive import ContrastiveLoss
from custom.losses.encodings import Encodings
from custom.losses.rivals import EmbeddingDistance, PairwiseSimilarity, PseudoLabels

__all__ = ["CDRSLoss", "ContrastiveLoss", "EmbeddingDistance", "Encodings", "PairwiseSimilarity", "PseudoLabels"]
