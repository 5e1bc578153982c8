"""Putting the user's model in training or evaluation mode, and back as it was found."""

import warnings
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

_PRETRAINED = (
    "{} has weights that train, but is in eval mode, as from_pretrained leaves it. So it has no "
    "dropout, and its BatchNorm is frozen. Call model.train() before you make the trainer. If you "
    "mean this, freeze its weights, or call its eval() only afterwards."
)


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


def prepare_for_training(model: nn.Module) -> None:
    """Do what ``model.train()`` would, but for the layers that the user has put in eval mode."""
    if isinstance(model, ScriptModule) or not model.training:  # A frozen script has no mode.
        return
    trained = {id(x) for x in model.parameters() if x.requires_grad}
    for name, part in model.named_modules():
        # Hugging Face's models come in eval mode, and a wrapper does not change that.
        if hasattr(part, "from_pretrained") and hasattr(part, "config") and not part.training:
            own = {id(x) for x in part.parameters() if x.requires_grad}
            if own and own == trained:
                part.train()
            elif own:
                warnings.warn(_PRETRAINED.format(name), RuntimeWarning, 2)
                break
    modules = [module for module in model.modules() if hasattr(module, "training")]
    if any(map(_has_own_switch, modules)):  # A new model is in training mode without its call.
        flags = [module.training for module in modules]
        model.train()
        _switch(modules, [flag and m.training for flag, m in zip(flags, modules, strict=True)])


@contextmanager
def in_mode(model: nn.Module, modules: Sequence[nn.Module], training: bool) -> Iterator[None]:
    """Layers that the user put in eval mode, a frozen BatchNorm say, stay so in training."""
    if training and model.training:
        yield
        return
    flags, by_method = [module.training for module in modules], switches_by_hand(modules)
    if by_method:
        _switch_one(model, training)
    else:
        for module in modules:
            vars(module)["training"] = training  # Module.train takes ten times as long.
    try:
        yield
    finally:
        if by_method:
            _switch(modules, flags)
        else:
            for module, flag in zip(modules, flags, strict=True):
                vars(module)["training"] = flag


def _switch(modules: Sequence[nn.Module], flags: Sequence[bool]) -> None:
    """Go from the top down, as the user's calls did. Twice, since a layer may have two parents."""
    for module, flag in [*zip(modules, flags, strict=True)] * 2:
        if module.training != flag:
            _switch_one(module, flag)
            module.training = flag


def _switch_one(module: nn.Module, training: bool) -> None:
    module.train(True) if training else module.eval()


def _has_own_switch(module: nn.Module) -> bool:
    kind = type(module)
    is_stock = kind.train is nn.Module.train and kind.eval is nn.Module.eval
    return not is_stock or "train" in vars(module)


def require_no_autocast(setup: Setup, kinds: Iterable[str]) -> None:
    if setup.precision == "fp32" and any(map(torch.is_autocast_enabled, kinds)):
        raise TrainBridgeError(
            "torch.autocast around the trainer does not reach the devices' threads. Pass "
            'precision="bf16" or "fp16" to the trainer instead.'
        )


def switches_by_hand(modules: Sequence[nn.Module]) -> bool:
    """Tell whether a change of mode may do more than set flags, such as merging an adapter."""
    return any(isinstance(module, ScriptModule) or _has_own_switch(module) for module in modules)


def has_lazy_layers(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers())))


def settle_lazy_layers(model: nn.Module, inputs: Tree) -> None:
    """Give lazy layers their shapes, once, so that all copies start from one draw."""
    if has_lazy_layers(model):
        with in_mode(model, list(model.modules()), training=False):
            call_with(model, inputs)
