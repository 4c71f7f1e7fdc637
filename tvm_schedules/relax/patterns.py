"""Finds the placeholder calls in a dataflow block, and the operators to fuse with each matmul.

The matching is written by hand. Each of a matmul's neighbors is optional and must have no other
user, which takes more code in ``tvm.relax.dpl``.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import relax

from tvm_schedules.dispatch import LinearKernel
from tvm_schedules.layout import TILE_ROWS
from tvm_schedules.ops.linear import Activation, LinearOp, Signature
from tvm_schedules.ops.placeholder import (
    MatmulPlaceholder,
    StandalonePlaceholder,
    parse_placeholder,
)
from tvm_schedules.versions import PrimFunc, Target, get_constant_array, tirx

_ACTIVATIONS_BY_OPERATOR: dict[str, Activation] = {
    "relax.nn.silu": "silu",
    "relax.nn.gelu_tanh": "gelu_tanh",
    "relax.nn.gelu": "gelu",
    "relax.nn.relu": "relu",
}


@dataclass(frozen=True)
class StandaloneKernel:
    """The kernel of ``placeholder`` for ``target``, with the interface of ``LinearKernel``."""

    placeholder: StandalonePlaceholder
    target: Target

    @property
    def name(self) -> str:
        """The kernel's symbol."""
        return self.placeholder.name

    def build_function(self) -> PrimFunc:
        """Builds the kernel as a scheduled, private TensorIR function."""
        return self.placeholder.build_function(self.target)


class _ScratchFirstKernel(LinearKernel):
    """Takes its scratch buffers before its output, so that a Relax call can pass them as inputs.

    TVM's CUDA graph pass does not follow a function's result through a tuple of outputs. It would
    put the logits in storage that all functions share, where the next call overwrites them.
    """

    def get_output_signature(self, token_dims: Sequence[Any]) -> Signature:
        signature = super().get_output_signature(token_dims)
        output = signature.pop("output")
        return signature | {"output": output}


@dataclass(frozen=True)
class Match:
    """A subgraph that one kernel call replaces."""

    kernel: LinearKernel | StandaloneKernel
    arguments: list[Any]
    output_types: list[relax.TensorType]
    result: Any
    """The variable that the kernel call defines."""
    intermediates: list[Any]
    """The other variables of the subgraph, whose bindings are removed."""


def find_matches(block: relax.DataflowBlock, target: Target) -> Iterator[Match]:
    """Yields one match for each placeholder call in ``block``. Matches share only norms."""
    graph = _Graph(block)
    calls = [
        (variable, *call)
        for variable, value in graph.values.items()
        if (call := parse_placeholder(value))
    ]
    grouped_gemm_indices = [
        index
        for index, (_, placeholder, _) in enumerate(calls)
        if isinstance(placeholder, MatmulPlaceholder) and placeholder.op.routing
    ]
    matched_variables: set[Any] = set()
    for index, (variable, placeholder, inputs) in enumerate(calls):
        if isinstance(placeholder, MatmulPlaceholder):
            op = placeholder.op
            # Not for the experts: they hold most weights, so more precision there is too slow.
            if not op.routing and index < max(grouped_gemm_indices, default=0):
                op = replace(op, feeds_router=True)
            match = _MatmulFusion(graph, op, inputs, variable, matched_variables).fuse(target)
            matched_variables.update([match.result, *match.intermediates])
        else:
            assert isinstance(placeholder, StandalonePlaceholder)
            output_types = list(getattr(variable.ty, "fields", [variable.ty]))
            match = Match(StandaloneKernel(placeholder, target), inputs, output_types, variable, [])
        yield match


def find_linear_ops(function: relax.Function) -> list[LinearOp]:
    """Returns the fused matmuls of a freshly exported ``function``, in program order."""
    # The target affects the kernels, but not which operators are fused.
    target = Target("llvm")
    return [
        match.kernel.op
        for block in function.body.blocks
        if isinstance(block, relax.DataflowBlock)
        for match in find_matches(block, target)
        if isinstance(match.kernel, LinearKernel)
    ]


def find_double_reshapes(block: relax.DataflowBlock) -> Iterator[tuple[Any, Any]]:
    """Yields the variables of each reshape whose only user is a reshape, and of that user."""
    graph = _Graph(block)
    for variable, value in graph.values.items():
        user = graph.get_only_user(variable, "relax.reshape")
        if user is not None and get_operator_name(value) == "relax.reshape":
            yield variable, user


class _Graph:
    """The definitions and uses of the variables in one dataflow block."""

    def __init__(self, block: relax.DataflowBlock) -> None:
        self.values = {binding.var: binding.value for binding in block.bindings}
        self._users = relax.analysis.udchain(block)

    def get_users(self, variable: Any) -> list[Any]:
        """Returns no users for an output of the block, which fusion must not remove."""
        if not isinstance(variable, relax.DataflowVar):
            return []
        return list(self._users.get(variable, []))

    def get_only_user(self, variable: Any, *operator_names: str) -> Any:
        """Returns the single user of ``variable`` if it calls one of the operators, or None."""
        users = self.get_users(variable)
        if len(users) == 1 and get_operator_name(self.values[users[0]]) in operator_names:
            return users[0]
        return None

    def feeds_only_matmuls(self, variable: Any) -> bool:
        """Returns whether each user of ``variable`` is a matmul, as in a parallel block."""
        calls = [parse_placeholder(self.values[user]) for user in self.get_users(variable)]
        return bool(calls) and all(
            call and isinstance(call[0], MatmulPlaceholder) for call in calls
        )

    def get_split_outputs(self, split: Any) -> list[Any]:
        """Returns the variables of a split's outputs in order; none unless each is read once."""
        users = self.get_users(split)
        users_by_index = {getattr(self.values[user], "index", None): user for user in users}
        output_count = len(split.ty.fields)
        if len(users) != output_count or set(users_by_index) != set(range(output_count)):
            return []
        return [users_by_index[index] for index in range(output_count)]


class _MatmulFusion:
    """Extends the matmul ``op``, which defines ``result``, over its neighbors in ``graph``.

    ``matched_variables`` belong to other matches: two matmuls can feed the same addition.
    """

    def __init__(
        self,
        graph: _Graph,
        op: LinearOp,
        inputs: list[Any],
        result: Any,
        matched_variables: set[Any],
    ) -> None:
        self._graph, self._matched_variables = graph, matched_variables
        self._op, self._result = op, result
        self._arguments = dict(zip(op.get_input_signature([1]), inputs, strict=True))
        self._intermediates: list[Any] = []

    def fuse(self, target: Target) -> Match:
        """Fuses each neighbor that is present, in the order in which the kernel applies them."""
        self._fuse_norm()
        self._fuse_addition("bias", _get_shape(self._result)[-1:])
        self._fuse_activation()
        self._fuse_gate()
        self._fuse_addition("residual", _get_shape(self._result))
        self._fuse_cast()
        self._fuse_softcap()
        token_dims = _get_shape(self._arguments["x"])[: 1 if self._op.routing else -1]
        if is_one_token := all(_get_static_size(size) == 1 for size in token_dims):
            token_dims = [1] * len(token_dims)
        # Prefill, batched decode and verification share the kernel with a dynamic token count.
        kernel = _ScratchFirstKernel(self._op, target, is_one_token, len(token_dims))
        *scratch_specs, output_spec = kernel.get_output_signature(token_dims).values()
        scratch_buffers = [
            relax.op.builtin.alloc_tensor(relax.ShapeExpr(shape), dtype, runtime_device_index=0)
            for shape, dtype in scratch_specs
        ]
        inputs = [self._arguments[name] for name in self._op.get_input_signature(token_dims)]
        return Match(
            kernel,
            inputs + scratch_buffers,
            [relax.TensorType(*output_spec)],
            self._result,
            self._intermediates,
        )

    def _extend(self, op: LinearOp, result: Any, *intermediates: Any) -> None:
        self._intermediates += [self._result, *intermediates]
        self._op, self._result = op, result

    def _fuse_norm(self) -> None:
        normalized = self._arguments["x"]
        norm: Any = self._graph.values.get(normalized)
        if not _is_last_axis_norm(norm) or not self._graph.feeds_only_matmuls(normalized):
            return
        x, *parameters = norm.args
        # With dependent launch, a kernel reads the parameters before earlier kernels have finished.
        if any(isinstance(self._graph.values.get(value), relax.Call) for value in parameters):
            return
        is_layer_norm = get_operator_name(norm) == "relax.nn.layer_norm"
        self._op = replace(self._op, norm_eps=float(norm.attrs.epsilon), layer_norm=is_layer_norm)
        self._arguments |= dict(zip(self._op.norm_parameters, parameters, strict=True), x=x)
        self._intermediates.append(normalized)

    def _fuse_addition(self, name: str, expected_shape: list[Any]) -> None:
        """Fuses an addend of ``expected_shape`` as the input ``name``: "bias" or "residual"."""
        addition = self._graph.get_only_user(self._result, "relax.add")
        if addition is None or addition in self._matched_variables:
            return
        left, right = self._graph.values[addition].args
        addend = right if left.same_as(self._result) else left
        has_shape = list(map(str, _get_shape(addend))) == list(map(str, expected_shape))
        if has_shape and not addend.same_as(self._result):
            self._arguments[name] = addend
            changes: dict[str, Any] = {name: True}
            self._extend(replace(self._op, **changes), addition)

    def _fuse_activation(self) -> None:
        """Fuses the activation function of an MLP without a gate."""
        activated = self._graph.get_only_user(self._result, *_ACTIVATIONS_BY_OPERATOR)
        if activated is None:
            return
        activation = _ACTIVATIONS_BY_OPERATOR[self._graph.values[activated].op.name]
        self._extend(replace(self._op, activation=activation), activated)
        squared = self._graph.get_only_user(activated, "relax.square")
        if activation == "relu" and squared is not None:
            self._extend(replace(self._op, activation="relu_squared"), squared)

    def _fuse_gate(self) -> None:
        """Fuses ``activation(gate) * up``, where gate and up are the halves of the result."""
        graph, row_count = self._graph, self._op.matrix.rows
        split = graph.get_only_user(self._result, "relax.split")
        if split is None or self._op.activation or row_count % (2 * TILE_ROWS):
            return
        halves = graph.get_split_outputs(split)
        if [_get_static_size(_get_shape(half)[-1]) for half in halves] != [row_count // 2] * 2:
            return
        activated = graph.get_only_user(halves[0], *_ACTIVATIONS_BY_OPERATOR)
        gated = graph.get_only_user(halves[1], "relax.multiply")
        if activated is None or gated is None:
            return
        if graph.get_only_user(activated, "relax.multiply") == gated:
            gate = _ACTIVATIONS_BY_OPERATOR[graph.values[activated].op.name]
            self._extend(replace(self._op, gate=gate), gated, split, *halves, activated)

    def _fuse_cast(self) -> None:
        cast = self._graph.get_only_user(self._result, "relax.astype")
        if cast is not None and str(cast.ty.dtype) == "float32" and not self._op.residual:
            self._extend(replace(self._op, output_dtype="float32"), cast)

    def _fuse_softcap(self) -> None:
        """Fuses ``tanh(result / softcap) * softcap`` for a constant scalar softcap."""
        chain = [self._result]
        for operator_name in ("relax.divide", "relax.tanh", "relax.multiply"):
            if (user := self._graph.get_only_user(chain[-1], operator_name)) is None:
                return
            chain.append(user)
        _, divided, tanh, multiplied = chain
        divisor = get_constant_array(self._graph.values[divided].args[1])
        factor = get_constant_array(self._graph.values[multiplied].args[1])
        if self._op.residual or divisor is None or factor is None:
            return
        if divisor.shape == factor.shape == () and divisor == factor:
            self._extend(replace(self._op, softcap=float(factor)), multiplied, divided, tanh)


def get_operator_name(value: Any) -> str | None:
    """Returns the name of the operator that ``value`` calls, or None if it calls none."""
    return getattr(value.op, "name", None) if isinstance(value, relax.Call) else None


def _get_shape(variable: Any) -> list[Any]:
    return list(variable.ty.shape)


def _get_static_size(size: Any) -> int | None:
    return int(size) if isinstance(size, tirx.IntImm) else None


def _is_last_axis_norm(value: Any) -> bool:
    if get_operator_name(value) not in ("relax.nn.rms_norm", "relax.nn.layer_norm"):
        return False
    if not (getattr(value.attrs, "center", True) and getattr(value.attrs, "scale", True)):
        return False
    return [int(axis) for axis in value.attrs.axes] in ([-1], [len(_get_shape(value)) - 1])
