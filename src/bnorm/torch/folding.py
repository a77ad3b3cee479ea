"""Pickles of folded models name this module."""

from bnorm.torch.nn.folded import Folded, FoldedFeatures, FoldedRank

__all__ = ["Folded", "FoldedFeatures", "FoldedRank"]
