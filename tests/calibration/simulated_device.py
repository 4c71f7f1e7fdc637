"""A second device for machines without a GPU, which records its kernels and its transfers.

Tensors on ``DEVICE`` wrap CPU tensors, so results are real. As on CUDA, an operation fails if it
mixes them with CPU tensors other than scalars and indices, and NumPy cannot read them.
"""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

# The index distinguishes it from the meta device that holds no data.
DEVICE = torch.device("meta", 0)

aten = torch.ops.aten
_COPY_OPERATIONS = {aten._to_copy, aten.copy_}
_INDEX_OPERATIONS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# On CUDA these wait for the device: they return a number, or their output's shape depends on data.
_SYNCHRONIZING_OPERATIONS = {
    aten._local_scalar_dense,
    aten._linalg_check_errors,
    aten._unique2,
    aten.bincount,
    aten.equal,
    aten.masked_select,
    aten.nonzero,
}


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
        )
        tensor.host_values = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise RuntimeError(f"{function} was called outside simulate_device().")

    def __repr__(self):
        return f"DeviceTensor({tuple(self.shape)}, {self.dtype})"

    def tolist(self):
        return self.cpu().tolist()


class DeviceRecorder(TorchDispatchMode):
    """Runs operations on ``DEVICE``, and counts them."""

    def __init__(self):
        super().__init__()
        self.reset()

    def reset(self):
        """Discards everything recorded so far."""
        self.launches = Counter()
        """The operations on the device by name, without views."""
        self.synchronizations = Counter()
        """The operations for which a CUDA host would wait, by name. Copies count too."""
        self.uploaded_shapes, self.downloaded_shapes = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        wrappers = {id(t.host_values): t for t in tensors if isinstance(t, DeviceTensor)}
        if not wrappers and kwargs.get("device") != DEVICE:
            return function(*args, **kwargs)

        operation = function.overloadpacket
        if operation is aten.copy_:
            is_output_on_device = isinstance(args[0], DeviceTensor)
        else:
            is_output_on_device = (kwargs.get("device") or DEVICE).type == DEVICE.type
        self._record_operation(function, args, tensors, is_output_on_device)

        def unwrap(value):
            if isinstance(value, torch.device):
                return torch.device("cpu")
            return value.host_values if isinstance(value, DeviceTensor) else value

        def wrap(value):
            if not isinstance(value, torch.Tensor) or not is_output_on_device:
                return value
            return wrappers[id(value)] if id(value) in wrappers else DeviceTensor(value)

        return tree_map(wrap, function(*tree_map(unwrap, args), **tree_map(unwrap, kwargs)))

    def _record_operation(self, function, args, tensors, is_output_on_device):
        operation = function.overloadpacket
        name = operation.__name__
        if not function.is_view:
            self.launches[name] += 1
        if operation in _COPY_OPERATIONS:
            source = args[operation is aten.copy_]
            if isinstance(source, DeviceTensor) != is_output_on_device:
                self.synchronizations["upload" if is_output_on_device else "download"] += 1
                shapes = self.uploaded_shapes if is_output_on_device else self.downloaded_shapes
                shapes.append(tuple(source.shape))
            return
        has_host_operand = any(not isinstance(t, DeviceTensor) and t.ndim for t in tensors)
        if operation in _INDEX_OPERATIONS and isinstance(args[0], DeviceTensor):
            has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
            if has_host_operand or has_mask:
                self.synchronizations[name] += 1
        elif has_host_operand:
            raise RuntimeError(f"{function} has operands on both the CPU and the device.")
        elif operation in _SYNCHRONIZING_OPERATIONS:
            self.synchronizations[name] += 1


@contextmanager
def simulate_device():
    """Makes ``DEVICE`` usable, and yields its ``DeviceRecorder``."""
    # Otherwise ``torch.tensor(data, device=DEVICE)`` bypasses the recorder.
    previous = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)
    try:
        with mock.patch("torch.optim.adam._device_dtype_check_for_fused"), DeviceRecorder() as mode:
            yield mode
    finally:
        torch._C._set_only_lift_cpu_tensors(previous)
