"""Keeps the `Folded` classes importable from here, because pickles name this module."""

from bnorm.torch.nn.folded import Folded, FoldedFeatures, FoldedRank

__all__ = ["Folded", "FoldedFeatures", "FoldedRank"]
