"""The top-k router of a mixture of experts, and the weighted sum of the experts' outputs.

An *assignment* is one of a token's top-k experts, and has the index ``token * top_k + rank``. Each
row of the *routing metadata* describes a small matmul with one expert's weights::

    expert, assignment_count, assignment, assignment, ...

Unused rows have a count of 0. Kernels index the activations through these rows, so activations are
never sorted or copied.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

from tvm import te
from tvm.relax.frontend import nn

from tvm_schedules.layout import ceil_div
from tvm_schedules.ops.linear import ROUTING_HEADER_SIZE, ExpertRouting, Signature
from tvm_schedules.ops.placeholder import StandalonePlaceholder
from tvm_schedules.tir.builder import (
    Array,
    Expr,
    bind_value,
    build_prim_func,
    cast,
    declare_parameter,
    emit_if,
    emit_kernel_body,
    emit_parallel_for,
    make_constant,
    make_size_variable,
    sum_exprs,
)
from tvm_schedules.versions import PrimFunc, T, Target, tirx

# Sigmoid scores can all underflow to zero.
_MIN_DENOMINATOR = 1e-20


@dataclass(frozen=True)
class ExpertGroups:
    """Restricts a token to the experts of the ``selected_count`` best of ``count`` equal groups."""

    count: int
    selected_count: int
    sums_two_best: bool
    """Whether a group's score is the sum of its two highest scores, instead of the highest."""


@dataclass(frozen=True)
class TopKRouter(StandalonePlaceholder):
    """Selects each token's ``top_k`` experts, and groups the assignments by expert."""

    name: ClassVar[str] = "omniquant_route"
    expert_count: int
    top_k: int
    renormalize: bool
    """Whether the weights of a token's selected experts are rescaled to sum to one."""
    one_token: bool
    """Whether the token count is fixed at 1."""
    score_function: Literal["softmax", "sigmoid"] = "softmax"
    weight_scale: float = 1.0
    """The factor of the routing weights, after any renormalization."""
    groups: ExpertGroups | None = None
    bias_dtype: str | None = None
    """The dtype of the selection bias, or None without one. It requires sigmoid scores."""
    has_shared_gate: bool = False
    """Whether the logits have a last column for the shared expert, which the router ignores."""

    def __call__(self, logits: nn.Tensor, *bias: nn.Tensor) -> tuple[nn.Tensor, nn.Tensor]:
        """Maps float32 logits [tokens, experts] to routing weights [tokens, top_k] and metadata.

        The ``bias`` [experts] is added to the scores that select experts, but not to the weights.
        """
        outputs = self.get_output_signature(logits.shape[0]).values()
        routing_weights, routing_metadata, *_ = self.emit_call([logits, *bias], *outputs)
        return routing_weights, routing_metadata

    @property
    def logit_count(self) -> int:
        """The number of logits per token."""
        return self.expert_count + self.has_shared_gate

    def get_output_signature(self, token_count: Expr) -> Signature:
        """Returns the kernel's two results, then its two scratch buffers."""
        metadata_shape = ExpertRouting(self.expert_count, self.top_k).get_metadata_shape(
            token_count
        )
        return {
            "routing_weights": ((token_count, self.top_k), "float32"),
            "routing_metadata": (metadata_shape, "int32"),
            "topk_ids": ((token_count, self.top_k), "int32"),
            "expert_token_counts": ((self.expert_count,), "int32"),
        }

    def build_function(self, target: Target) -> PrimFunc:
        """Returns the kernel, which takes the logits, any bias, and then the outputs."""
        return build_prim_func(partial(self._emit, target))

    def _emit(self, target: Target) -> None:
        token_dim = 1 if self.one_token else make_size_variable("tokens", "int64")
        signature: Signature = {"logits": ((token_dim, self.logit_count), "float32")}
        if self.bias_dtype:
            signature["bias"] = ((self.expert_count,), self.bias_dtype)
        signature |= self.get_output_signature(token_dim)
        buffers = [declare_parameter(name, *spec) for name, spec in signature.items()]
        with emit_kernel_body():
            logits, *bias, weights, metadata, topk_ids, token_counts = map(Array.view, buffers)
            token_count = 1 if self.one_token else cast(token_dim, "int32")
            with emit_parallel_for(token_count, target) as token:
                token_logits = logits.with_offset(token * self.logit_count)
                token_expert_ids = topk_ids.with_offset(token * self.top_k)
                self._select_experts(token_logits, token_expert_ids, *bias)
                token_weights = weights.with_offset(token * self.top_k)
                self._compute_weights(token_logits, token_expert_ids, token_weights)
                # A single token needs no grouping: each assignment has its own row.
                for rank in range(self.top_k if self.one_token else 0):
                    for column, value in enumerate((topk_ids[rank], 1, rank)):
                        metadata[rank * int(metadata.shape[1]) + column] = value
            if not self.one_token:
                assignment_count = token_count * self.top_k
                self._group_by_expert(assignment_count, topk_ids, token_counts, metadata, target)

    def _select_experts(self, logits: Array, expert_ids: Array, bias: Array | None = None) -> None:
        """Writes a token's experts in descending order of score; in a tie, the lower is first."""
        # Without a bias, the logits have the order of the scores.
        scores = Array.allocate(self.expert_count, "float32")
        with T.serial(self.expert_count) as expert:
            logit = logits[expert]
            scores[expert] = _sigmoid(logit) + bias.load_floats(expert) if bias else logit
        if self.groups:
            _mask_unselected_groups(scores, self.expert_count, self.groups)
        with T.serial(self.top_k) as rank:
            expert_ids[rank] = _pop_maximum(scores, self.expert_count)

    def _compute_weights(self, logits: Array, expert_ids: Array, weights: Array) -> None:
        is_softmax, max_logit = self.score_function == "softmax", bind_value(logits[expert_ids[0]])

        def compute_score(expert: Expr) -> Expr:
            return tirx.exp(logits[expert] - max_logit) if is_softmax else _sigmoid(logits[expert])

        is_normalized = self.renormalize or is_softmax
        denominator = Array.allocate_filled(
            1, make_constant(_MIN_DENOMINATOR if is_normalized else 1, "float32")
        )
        if is_normalized:
            with T.serial(self.top_k if self.renormalize else self.expert_count) as index:
                denominator[0] += compute_score(expert_ids[index] if self.renormalize else index)
        with T.serial(self.top_k) as rank:
            weights[rank] = compute_score(expert_ids[rank]) / denominator[0] * self.weight_scale

    def _group_by_expert(
        self,
        assignment_count: Expr,
        topk_ids: Array,
        token_counts: Array,
        metadata: Array,
        target: Target,
    ) -> None:
        """Writes ``metadata`` with one thread per expert: deterministic, and without atomics."""
        row_count, row_length = cast(metadata.shape[0], "int32"), int(metadata.shape[1])
        row_capacity = row_length - ROUTING_HEADER_SIZE
        with emit_parallel_for(self.expert_count, target) as expert:
            count = Array.allocate_filled(1, make_constant(0, "int32"))
            with T.serial(assignment_count) as assignment:
                count[0] += tirx.Select(topk_ids[assignment] == expert, 1, 0)
            token_counts[expert] = count[0]
        with emit_parallel_for(self.expert_count, target) as expert:
            first_row, count = (
                Array.allocate_filled(1, make_constant(0, "int32")) for _ in range(2)
            )
            with T.serial(expert) as previous_expert:
                first_row[0] += ceil_div(token_counts[previous_expert], row_capacity)
            with T.serial(assignment_count) as assignment, emit_if(topk_ids[assignment] == expert):
                start = (first_row[0] + count[0] // row_capacity) * row_length
                column = count[0] % row_capacity
                metadata[start], metadata[start + 1] = expert, column + 1
                metadata[start + ROUTING_HEADER_SIZE + column] = assignment
                count[0] += 1
            end_row = bind_value(first_row[0] + ceil_div(count[0], row_capacity))
            with (
                emit_if(expert == self.expert_count - 1),
                T.serial(row_count - end_row) as unused_row,
            ):
                metadata[(end_row + unused_row) * row_length + 1] = 0


def _sigmoid(logit: Expr) -> Expr:
    return 1 / (1 + tirx.exp(-logit))


def _pop_maximum(scores: Array, count: int) -> Expr:
    """Returns the index of the first maximum of ``scores``, and sets it to the lowest float32."""
    argmax = Array.allocate_filled(1, make_constant(0, "int32"))
    maximum = Array.allocate_filled(1, scores[0])
    with T.serial(count) as index, emit_if(scores[index] > maximum[0]):
        argmax[0], maximum[0] = index, scores[index]
    scores[argmax[0]] = tirx.min_value("float32")
    return argmax[0]


def _mask_unselected_groups(scores: Array, expert_count: int, groups: ExpertGroups) -> None:
    group_size, lowest = expert_count // groups.count, tirx.min_value("float32")
    group_scores = Array.allocate(groups.count, "float32")
    with T.serial(groups.count) as group:
        best = Array.allocate_filled(2, lowest)
        with T.serial(group_size) as member:
            score = bind_value(scores[group * group_size + member])
            best[1] = tirx.max(best[1], tirx.min(best[0], score))
            best[0] = tirx.max(best[0], score)
        group_scores[group] = best[0] + best[1] if groups.sums_two_best else best[0]
    with T.serial(groups.selected_count):
        _pop_maximum(group_scores, groups.count)
    with T.serial(expert_count) as expert, emit_if(group_scores[expert // group_size] > lowest):
        scores[expert] = lowest


def combine_expert_outputs(
    expert_outputs: nn.Tensor,
    routing_weights: nn.Tensor | None,
    shared_output: nn.Tensor | None = None,
    gate_logits: nn.Tensor | None = None,
) -> nn.Tensor:
    """Returns each token's sum of expert outputs, [tokens, hidden], with the default schedule.

    Args:
        expert_outputs: [tokens, top_k, hidden].
        routing_weights: float32 [tokens, top_k], or None for weights of 1.
        shared_output: The output of a shared expert, [tokens, hidden].
        gate_logits: float32 [tokens, logit_count]. The sigmoid of the last column scales
            ``shared_output``.
    """
    arguments = {"weights": routing_weights, "shared": shared_output, "logits": gate_logits}
    operands = {name: tensor for name, tensor in arguments.items() if tensor is not None}

    def compute_weighted_sum(outputs: te.Tensor, *tensors: te.Tensor) -> te.Tensor:
        token_count, top_k, hidden_size = outputs.shape
        weights, shared, logits = map(dict(zip(operands, tensors, strict=True)).get, arguments)

        def compute_element(token: Expr, column: Expr) -> Expr:
            terms = [cast(outputs(token, rank, column), "float32") for rank in range(int(top_k))]
            if weights is not None:
                terms = [term * weights(token, rank) for rank, term in enumerate(terms)]
            if shared is not None:
                terms.append(cast(shared(token, column), "float32"))
            if logits is not None:
                terms[-1] *= _sigmoid(logits(token, logits.shape[1] - 1))
            return cast(sum_exprs(terms), str(outputs.dtype))

        return te.compute((token_count, hidden_size), compute_element, name="omniquant_mix")

    inputs = [expert_outputs, *operands.values()]
    return nn.op.tensor_expr_op(compute_weighted_sum, "omniquant_mix", inputs)
