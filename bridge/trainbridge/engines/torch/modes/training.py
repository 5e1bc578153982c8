"""Putting the user's model in training or evaluation mode, and back as it was found."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import torch
from torch import nn
from torch.jit import ScriptModule

from trainbridge.engines.contract.step import Setup
from trainbridge.engines.torch.copies.statistics import normalises_batches
from trainbridge.errors import TrainBridgeError
from trainbridge.values.trees import Tree, call_with


class Layers(NamedTuple):
    """What some of a model's layers do."""

    normalise_batches: bool
    synchronise: bool
    switch_by_hand: bool

    @classmethod
    def of(cls, model: nn.Module, setup: Setup) -> "Layers":
        modules = list(model.modules())
        normalise = any(map(normalises_batches, modules))
        has_own = any(isinstance(module, nn.SyncBatchNorm) for module in modules)
        synchronise = has_own or (normalise and setup.sync_batch_norm)
        return cls(normalise, synchronise, switches_by_hand(modules))


def call_own_train_methods(model: nn.Module) -> None:
    """A new model is in training mode without them, though they may be what freezes a layer."""
    modules = list(model.modules())
    if model.training and any(type(module).train is not nn.Module.train for module in modules):
        evaluating = [module for module in modules if not module.training]
        model.train()
        for module in evaluating:
            module.training = False


@contextmanager
def in_mode(model: nn.Module, modules: Sequence[nn.Module], training: bool) -> Iterator[None]:
    """Layers that the user put in eval mode, a frozen BatchNorm say, stay so in training."""
    if training and model.training:
        yield
        return
    was_training, flags = model.training, [module.training for module in modules]
    by_method = switches_by_hand(modules)
    if by_method:
        model.train(training)
    else:
        for module in modules:
            vars(module)["training"] = training  # Module.train takes ten times as long.
    try:
        yield
    finally:
        if by_method:
            model.train(was_training)
        for module, flag in zip(modules, flags, strict=True):
            if by_method:
                module.training = flag
            else:
                vars(module)["training"] = flag


def require_no_autocast(setup: Setup, kinds: Iterable[str]) -> None:
    if setup.precision == "fp32" and any(map(torch.is_autocast_enabled, kinds)):
        raise TrainBridgeError(
            "torch.autocast around the trainer does not reach the devices' threads. Pass "
            'precision="bf16" or "fp16" to the trainer instead.'
        )


def switches_by_hand(modules: Sequence[nn.Module]) -> bool:
    """Tell whether a change of mode may do more than set flags, such as merging an adapter."""
    kinds = {type(module) for module in modules}
    return any(k.train is not nn.Module.train or issubclass(k, ScriptModule) for k in kinds)


def has_lazy_layers(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers())))


def settle_lazy_layers(model: nn.Module, inputs: Tree) -> None:
    """Give lazy layers their shapes, once, so that all copies start from one draw."""
    if has_lazy_layers(model):
        with in_mode(model, list(model.modules()), training=False):
            call_with(model, inputs)
