"""Keeps what `fold` leaves importable from here, because pickles name this module."""

from bnorm.torch.fusion.folded import Closed, Folded, FoldedFeatures, FoldedRank

__all__ = ["Closed", "Folded", "FoldedFeatures", "FoldedRank"]
