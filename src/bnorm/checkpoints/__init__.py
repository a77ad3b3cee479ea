"""Loads and saves batch norms in other frameworks' files."""

from bnorm.checkpoints.conventions import CONVENTIONS, Convention
from bnorm.checkpoints.loading import Checkpoint, CheckpointWarning, load
from bnorm.checkpoints.saving import save

__all__ = ["CONVENTIONS", "Checkpoint", "CheckpointWarning", "Convention", "load", "save"]
