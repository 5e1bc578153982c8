"""This rank's passes through a sharded model, and its part of the step."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from trainbridge.engines.common.read_back import measured_now, read_back, settled
from trainbridge.engines.contract.program import Pass, Peers
from trainbridge.engines.contract.scores import Score
from trainbridge.engines.contract.step import Decision, Measurement, Rule, Update
from trainbridge.engines.torch.fully_sharded.autocast import without_saved_casts
from trainbridge.engines.torch.fully_sharded.layer_order import require_one_backward
from trainbridge.engines.torch.fully_sharded.optimizer import OptimizerOfShards
from trainbridge.engines.torch.fully_sharded.shards import local
from trainbridge.engines.torch.fully_sharded.wrapping import sharded_layers
from trainbridge.engines.torch.gradients.norms import norm_on_card, norms_on_cpu
from trainbridge.engines.torch.ops import operations
from trainbridge.engines.torch.pass_context import ReplicaContext, TorchPassContext
from trainbridge.errors import TrainBridgeError
from trainbridge.ranks.world import is_known_to_all
from trainbridge.values.batch import Batch
from trainbridge.values.scopes import NOTHING
from trainbridge.values.totals import Totals
from trainbridge.values.trees import Tree

_OF_A_SHARD = "mixed torch.Tensor and DTensor", "not supported for tensor subclasses"
_USE_DECAY = "Use the optimizer's weight decay, or compute that term in the layer."


@contextmanager
def naming_stray_weights() -> Iterator[None]:
    """PyTorch's own words for this speak of its types, and not of the cause."""
    try:
        yield
    except RuntimeError as error:
        if not any(words in str(error) for words in _OF_A_SHARD):
            raise
        raise TrainBridgeError(
            "A sharded weight is used outside its layer's forward, where a rank has only a part "
            f"of it. {_USE_DECAY}"
        ) from error


class _Context(TorchPassContext):
    """Forward and backward are full of collectives, so the ranks meet between the two.

    One that has failed in its loss can say so there.
    """

    is_in_collectives = False

    def __init__(self, layers: Sequence[Any], *pass_of: Any) -> None:
        super().__init__(*pass_of)
        self._layers = layers

    def forward(self, with_terms: bool = False) -> Tree:
        self.is_in_collectives = True
        output = super().forward(with_terms)
        self.is_in_collectives = False
        return output

    def backward(self, loss: Score) -> None:
        with self._together([loss.sum]):
            super().backward(loss)

    def backward_from(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        with self._together(outputs):
            super().backward_from(outputs, gradients)

    @contextmanager
    def _together(self, starts: Sequence[Any]) -> Iterator[None]:
        require_one_backward(self._layers, starts, self._replica.setup.world)
        self.is_in_collectives = True
        yield
        self.is_in_collectives = False


class ReplicaOfShards:
    def __init__(self, context: ReplicaContext, optimizer: OptimizerOfShards) -> None:
        self.context, self._optimizer = context, optimizer
        self._slot, self._world = context.slot, context.setup.world
        self._layers = sharded_layers(context.module)
        # The pending step's. On the weights, the user might take them for the batch's own.
        self.gradients: dict[str, Tensor] = {}
        self.factor: float = self._world.size  # From them to the sums, since fully_shard averages.
        self.reach = 0  # A checksum of the weights that each pass has reached.

    def upload(self, shard: Batch) -> Batch:
        return shard

    def train(self, shard: Batch, plan: Pass, prepared: None, peers: Peers) -> float:
        slot, weights = self._slot, self._optimizer.weights
        if slot.loss_scale is not None and plan.loss_scale is not None:
            slot.loss_scale.fill_(plan.loss_scale)
        for name, weight in weights.items():
            weight.grad = self.gradients.get(name)
        context = _Context(self._layers, self.context, shard, plan, peers)
        try:
            with torch.enable_grad(), self._adding_zeros(plan.is_idle), self._refusing_strays():
                scores = self._run(context)
            self.gradients = {n: x.grad for n, x in weights.items() if x.grad is not None}
        finally:
            for weight in weights.values():
                weight.grad = None
        self.reach = zlib.crc32(repr(list(self.gradients)).encode(), self.reach)
        if not plan.is_idle:
            slot.scores.append(settled(operations, scores, shard))
        return context.divisor(plan)

    def evaluate(self, shard: Batch, plan: Pass, peers: Peers) -> Totals:
        scores = self._run(_Context(self._layers, self.context, shard, plan, peers))
        for layer in self._layers:  # The outermost waits for a backward pass to do so.
            layer.reshard()
        return read_back(operations, [settled(operations, scores, shard)])()

    def pending_totals(self) -> Totals:
        return read_back(operations, self._slot.scores)()

    def measure(self) -> Measurement:
        own, streams = [*map(local, self.gradients.values())], self._slot.streams
        norms = [norm_on_card(own, streams.device)] if streams.is_async else norms_on_cpu(own)
        found, factor = measured_now(operations, self._slot.scores, own, norms), self.factor
        return found._replace(magnitude=lambda: found.magnitude() * factor)

    def decide(self, measurement: Measurement, rule: Rule, peers: Peers) -> Decision:
        raise NotImplementedError("sharded weights' steps are decided on the host")

    def apply(self, update: Update, decision: Decision, peers: Peers) -> None:
        if not decision.is_blocked and self.gradients:
            scale = decision.scale * update.rescale * self.factor
            self._optimizer.step(self.gradients, update, scale)
        self._end_step()
        self._world.exchange("the end of an update")  # Only then may a rank read another's shards.

    def forget_failed_pass(self) -> bool:
        return False

    def discard(self) -> None:
        self._end_step()

    def _run(self, context: _Context) -> dict[str, Score]:
        casts = NOTHING if self.context.setup.precision == "fp32" else without_saved_casts()
        try:
            with self._slot.during_pass(), context.scope(), casts, naming_stray_weights():
                return context.plan.program.run(context)
        except Exception as error:
            if context.is_in_collectives and self._world.size > 1 and not is_known_to_all(error):
                self._world.leave(
                    "This rank failed in the middle of a pass over sharded weights, where the "
                    f"others cannot be told: {type(error).__name__}: {error}"
                )
            else:
                self._layers[0].reset_iter_state()
            raise

    @contextmanager
    def _adding_zeros(self, is_wanted: bool) -> Iterator[None]:
        """A rank with no rows runs another's. Scaling that loss by zero would let a NaN through."""
        with ExitStack() as stack:

            def hook_the_whole_weights(layer: nn.Module, _: Any) -> None:
                for x in layer.parameters():
                    if x.requires_grad and not isinstance(x, DTensor):
                        stack.callback(x.register_hook(torch.zeros_like).remove)

            for layer in self._layers if is_wanted else ():
                stack.callback(layer.register_forward_pre_hook(hook_the_whole_weights).remove)
            yield

    @contextmanager
    def _refusing_strays(self) -> Iterator[None]:
        """A gradient that autograd itself gives a shard is one that no rank sums with its own."""
        reached: list[str] = []
        with ExitStack() as stack:
            for name, x in self._optimizer.weights.items():
                if x.requires_grad:
                    stack.callback(x.register_hook(lambda _, n=name: reached.append(n)).remove)
            yield
        if reached:
            raise TrainBridgeError(
                f"The loss uses the sharded weight {reached[0]} outside its layer's forward, where "
                f"the ranks do not sum its gradient. {_USE_DECAY}"
            )

    def _end_step(self) -> None:
        self._slot.scores.clear()
        self.gradients, self.factor, self.reach = {}, self._world.size, 0
