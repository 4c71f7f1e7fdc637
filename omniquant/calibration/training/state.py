"""Snapshots of a long training run, from which the same command resumes."""

from dataclasses import astuple, dataclass

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor
from torch.optim import Optimizer

from omniquant.checkpoint.staging import StagingArea

_SNAPSHOT_FILE = "training.safetensors"


@dataclass
class TrainingProgress:
    """The number of finished steps, and the initial and the lowest validation loss."""

    step: int
    initial_loss: float
    best_loss: float


class SnapshotStore:
    """The latest training snapshot in ``staging``.

    ``initial_checksum`` identifies the state that training starts from. A snapshot that was saved
    with another checksum is ignored.
    """

    def __init__(self, staging: StagingArea, initial_checksum: str) -> None:
        self._staging = staging
        self._checksum = torch.tensor(list(initial_checksum.encode()), dtype=torch.uint8)

    def save_snapshot(
        self,
        total_steps: int,
        progress: TrainingProgress,
        optimizer: Optimizer,
        best_values: list[Tensor],
    ) -> None:
        """Atomically saves ``progress``, the parameters and state of ``optimizer``, and the rest.

        ``best_values`` holds each parameter's value at the lowest validation loss, in the
        optimizer's order. ``total_steps`` is the length of the whole run.
        """
        tensors = {
            "start": self._checksum,
            "progress": torch.tensor([total_steps, *astuple(progress)], dtype=torch.float64),
        }
        optimizer_state = optimizer.state_dict()["state"]
        for index, parameter in enumerate(_get_parameters(optimizer)):
            entries = {"value": parameter.detach(), "best": best_values[index]}
            entries |= optimizer_state.get(index, {})  # Absent until it has had a gradient.
            tensors |= {f"{index}.{name}": tensor.cpu() for name, tensor in entries.items()}
        self._staging.write_state_file(_SNAPSHOT_FILE, save(tensors))

    def restore_snapshot(
        self, total_steps: int, optimizer: Optimizer, best_values: list[Tensor]
    ) -> TrainingProgress | None:
        """Restores ``optimizer``, its parameters and ``best_values`` in place.

        Returns:
            The saved progress. None, with nothing changed, if the snapshot is missing or damaged,
            or has another checksum or ``total_steps``.
        """
        try:
            tensors = load_file(self._staging.directory / _SNAPSHOT_FILE)
        except (FileNotFoundError, SafetensorError):
            return None
        saved_total_steps, step, initial_loss, best_loss = tensors.pop("progress").tolist()
        if saved_total_steps != total_steps or not torch.equal(
            tensors.pop("start"), self._checksum
        ):
            return None
        for index, parameter in enumerate(_get_parameters(optimizer)):
            parameter.copy_(tensors.pop(f"{index}.value"))
            best_values[index].copy_(tensors.pop(f"{index}.best"))
        optimizer_state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            prefix, _, name = key.partition(".")
            # Cloned, because the loaded tensors may be views of the file.
            optimizer_state.setdefault(int(prefix), {})[name] = tensor.clone()
        optimizer.load_state_dict(optimizer.state_dict() | {"state": optimizer_state})
        return TrainingProgress(int(step), initial_loss, best_loss)


def _get_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
