"""The checkpoint format. Reading requires only NumPy; the ``writer`` module imports torch."""

from omniquant.checkpoint.manifest import Manifest
from omniquant.checkpoint.matrix import QuantizedMatrix
from omniquant.checkpoint.reader import Checkpoint, is_checkpoint

__all__ = ["Checkpoint", "Manifest", "QuantizedMatrix", "is_checkpoint"]
