"""The model on one PyTorch device: its passes, and its part of the step."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from trainbridge.engines.common.collectives import YieldingPeers
from trainbridge.engines.common.numerics import checked_magnitude
from trainbridge.engines.common.read_back import measured_now, read_back, settled
from trainbridge.engines.contract.program import Pass, Peers
from trainbridge.engines.contract.scores import Score
from trainbridge.engines.contract.step import Decision, Measurement, Rule, Update
from trainbridge.engines.torch.copies.fingerprints import EditCheck
from trainbridge.engines.torch.copies.model_copies import ModelCopies
from trainbridge.engines.torch.copies.rollback import Rollback
from trainbridge.engines.torch.device.capture import capture_pass
from trainbridge.engines.torch.device.inputs import upload
from trainbridge.engines.torch.gradients.norms import norm_on_card, norms_on_cpu
from trainbridge.engines.torch.gradients.reducer import Reducer
from trainbridge.engines.torch.ops import operations
from trainbridge.engines.torch.optim import gate
from trainbridge.engines.torch.optim.kernels import Gate
from trainbridge.engines.torch.optim.optimizer import Updater
from trainbridge.engines.torch.pass_context import (
    ReplicaContext,
    TorchPassContext,
    was_raised_by_autograd,
)
from trainbridge.errors import TrainBridgeError, is_fatal_to_card
from trainbridge.values.batch import Batch, arrays_of, is_array
from trainbridge.values.scopes import NOTHING
from trainbridge.values.totals import Totals

Result = TypeVar("Result")


class Prepared(NamedTuple):
    """What the group has settled for one replica's training pass."""

    overlaps: bool  # Whether each bucket's reduction starts as soon as it is filled.
    leaves_gradients: bool  # For the group to take, once no other thread can add to them.
    graph_key: Hashable | None


class TorchReplica:
    def __init__(
        self,
        context: ReplicaContext,
        copies: ModelCopies,
        reducer: Reducer,
        updater: Updater,
        edit_check: EditCheck,
        rollback: Rollback | None,
    ) -> None:
        """The first replica has the ``rollback``, since its model is the user's."""
        self.context, self._slot, self._index = context, context.slot, context.slot.index
        self._copies, self._edit_check, self._rollback = copies, edit_check, rollback
        self._reducer, self._updater = reducer, updater
        self._streams, self._gradients = self._slot.streams, reducer.accumulators[self._index]

    def upload(self, shard: Batch) -> Batch:
        def place(name: Hashable, leaf: Any) -> Any:
            # The caller's stream may still be making a card's tensor. Only a pass waits for that.
            if name == "labels" or not is_array(leaf) or getattr(leaf, "is_cuda", False):
                return leaf  # Labels are weighed on the host.
            placed = upload(leaf, types.of(name, leaf), self._streams)
            return placed.requires_grad_() if getattr(leaf, "requires_grad", False) else placed

        types, inputs = self.context.types, shard.inputs
        if types.untried(inputs):
            return shard
        if isinstance(inputs, dict):
            return replace(shard, inputs={name: place(name, x) for name, x in inputs.items()})
        is_several = isinstance(inputs, tuple)
        placed = tuple(starmap(place, enumerate(inputs))) if is_several else place(0, inputs)
        return replace(shard, inputs=placed)

    def train(self, shard: Batch, plan: Pass, prepared: Prepared, peers: Peers) -> float:
        slot, gradients = self._slot, self._gradients
        peers = YieldingPeers(peers, partial(slot.rng.own_turn, False))
        on_filled = partial(peers.bucket_ready, start_reduction=self._reducer.bucket_ready)
        gradients.has_taken = False
        if self._rollback:
            self._rollback.save_once(self._copies.buffers)
        if slot.loss_scale is not None and plan.loss_scale is not None:
            slot.loss_scale.fill_(plan.loss_scale)
        with slot.during_pass(is_alone=bool(plan.why_whole)):
            if (captured := slot.graphs.find(prepared.graph_key)) is not None:
                scores, divisor = captured.replay(shard, plan, self._streams), captured.divisor
                gradients.note_replayed(captured.reached)
                for bucket in range(len(gradients.buckets) if prepared.overlaps else 0):
                    on_filled(bucket)
            else:
                context = TorchPassContext(self.context, shard, plan, peers)
                told = on_filled if prepared.overlaps else None
                key, watched = prepared.graph_key, self._copies.watched_code
                with NOTHING if key is None else slot.graphs.screening(key, watched):
                    scores = self._forward_backward(context, told, prepared.leaves_gradients)
                divisor = context.divisor
                slot.graphs.note_eager(key, context.sources)
        slot.scores.append(settled(operations, scores, shard))
        return divisor(plan)

    def evaluate(self, shard: Batch, plan: Pass, peers: Peers) -> Totals:
        scores = self._infer(plan.program.run, shard, plan, peers)
        return read_back(operations, [settled(operations, scores, shard)])()

    def pending_totals(self) -> Totals:
        return read_back(operations, self._slot.scores, self._streams.download)()

    def measure(self) -> Measurement:
        download, scores = self._streams.download, self._slot.scores
        if download is None:
            shard = self._reducer.to_measure(self._index)
            return measured_now(operations, scores, shard, norms_on_cpu(shard))
        arriving = read_back(operations, scores, download)  # These need not wait for other ranks.
        shard = self._reducer.to_measure(self._index)
        norm = norm_on_card(shard, self._streams.device)

        def magnitude() -> float:
            return checked_magnitude(operations, download([norm])()[0].item(), shard)

        def totals() -> Totals:
            self._streams.wait_for_downloads()
            return arriving()

        return Measurement(magnitude, totals, norm)

    def decide(self, measurement: Measurement, rule: Rule, peers: Peers) -> Decision:
        def all_reduce(each: list[Tensor]) -> list[Tensor]:
            self._reducer.all_reduce(each)
            return each

        # A loss of the whole batch is with one replica alone.
        losses = [scores["loss"] for scores in self._slot.scores if "loss" in scores]
        own = gate.evidence(measurement.on_device, losses, self._streams)
        whole = peers.gather("the gradient check", own, all_reduce)
        return gate.decide(whole, rule, self._streams, self._slot.loss_scale)

    def apply(self, update: Update, decision: Decision, peers: Peers) -> None:
        scale, is_blocked, _ = decision
        self._edit_check.finish_together(peers)
        if is_blocked is not True:
            scale = scale if update.rescale == 1 else scale * update.rescale
            flag = None if is_blocked is False else is_blocked
            self._updater.apply(self._index, update, Gate(scale, flag), peers)
        self._end_step(restore=is_blocked)

    def forget_failed_pass(self) -> bool:
        habits = self.context.habits
        habits.runs_out_of_memory = True
        if self._slot.graphs.is_on:
            self._slot.graphs.give_up("the card ran out of memory")
        self._gradients.clear_grads()
        has_strays = len(self.context.slots) > 1 and (habits.leaks or habits.loss_has_weights)
        return not (self._gradients.has_taken or has_strays)

    def discard(self) -> None:
        self._gradients.clear_grads()  # Left by a backward that failed.
        self._edit_check.drop()
        self._end_step(restore=True)

    def capture(self, shard: Batch, plan: Pass, key: Hashable) -> None:
        graphs, accumulators = self._slot.graphs, self._reducer.accumulators
        shared = accumulators, self._copies.parameters[0], self._copies.generators
        sources = graphs.due(key)
        assert sources is not None
        train = partial(self._forward_backward, on_filled=None, leaves_gradients=False)
        try:
            graphs.add(key, capture_pass(train, self.context, shard, plan, sources, *shared))
        except TrainBridgeError:
            pass  # An error of the batch's own comes again, from the eager pass.
        except Exception as error:
            if is_fatal_to_card(error):
                raise
            first_line = str(error.__context__ or error).strip().partition("\n")[0]
            graphs.give_up(f"a capture failed: {first_line}")

    def _forward_backward(
        self,
        context: TorchPassContext,
        on_filled: Callable[[int], None] | None,
        leaves_gradients: bool,
    ) -> dict[str, Score]:
        gradients = self._gradients
        fills = bool(gradients.buckets) and not leaves_gradients
        filling = gradients.filling(on_filled or (lambda _: None)) if fills else NOTHING
        with filling, self._recording(), context.scope():
            scores = context.plan.program.run(context)
        if not (fills or leaves_gradients):
            gradients.take_all()
        return scores

    def _recording(self) -> AbstractContextManager[Any]:
        return torch.enable_grad()

    def _infer(
        self, run: Callable[[TorchPassContext], Result], shard: Batch, plan: Pass, peers: Peers
    ) -> Result:
        slot, habits = self._slot, self.context.habits
        peers = YieldingPeers(peers, partial(slot.rng.own_turn, False))

        def attempt(with_gradients: bool) -> Result:
            context = TorchPassContext(self.context, shard, plan, peers)
            with (
                slot.during_pass(is_alone=bool(plan.why_whole)),
                torch.set_grad_enabled(with_gradients),
                context.scope(),
            ):
                return run(context)

        inputs = arrays_of(shard.inputs)
        if habits.differentiates or any(getattr(x, "requires_grad", False) for x in inputs):
            return attempt(True)
        try:
            return attempt(False)
        except RuntimeError as error:
            if not was_raised_by_autograd(error):
                raise
        habits.differentiates = True
        return attempt(True)

    def _end_step(self, restore: bool | Tensor) -> None:
        self._slot.scores.clear()
        self._reducer.end_step(self._index)
        if self._rollback:
            self._rollback.end_step(restore)
