"""Images with their channels last in memory, where convolutions and pools are fastest.

Only activations change layout, and only while they pass between functions that cannot tell. Before
any other sees one, it is laid out as usual again. So a view, an in-place edit or a random mask does
just what it does in a plain loop.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainbridge.audit.object_graph import inside, outside
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.modes.batch_norm import batch_norm
from trainbridge.engines.torch.ops.norm_on_host import has_channels_last

_MARK = "_trainbridge_channels_last"
_NEVER_MARKED = {int, float, bool, type(None), nn.Parameter}  # Most arguments, and quick to tell.
_ACTIVATIONS = "relu relu6 leaky_relu elu gelu silu mish hardswish hardsigmoid hardtanh"
_POOLS = "max_pool2d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d"
_ARITHMETIC = "add add_ mul mul_ relu relu_ sigmoid tanh __add__ __iadd__ __mul__ __imul__ __rmul__"
_BLIND = {
    *(getattr(functional, name) for name in f"{_ACTIVATIONS} {_POOLS} batch_norm".split()),
    *(getattr(Tensor, name) for name in _ARITHMETIC.split()),
    *(torch.relu, torch.relu_, torch.sigmoid, torch.tanh, torch.add, torch.mul, torch.cat),
}
_QUESTIONS = {
    *(Tensor.size, Tensor.dim, Tensor.is_contiguous, Tensor.__len__),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
}


def can_change_layout(model: nn.Module) -> bool:
    """TorchScript runs unseen, and a model whose weights are so laid out needs no help."""
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    if not convolutions:
        return False
    filters = (weight for module in convolutions for weight in module.parameters(recurse=False))
    reached = outside(inside(model), ()).seen.values()
    scripts = (torch.jit.ScriptModule, torch.ScriptFunction)
    is_stock = all(nn.parameter.is_lazy(weight) or weight.is_contiguous() for weight in filters)
    return is_stock and not any(isinstance(each, scripts) for each in reached)


class ChannelsLast(compat.FunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        run = partial(batch_norm, func) if func is functional.batch_norm else func
        if torch.compiler.is_compiling() or compat.is_under_torch_func():
            return run(*args, **kwargs)
        if func in _QUESTIONS:
            return func(*args, **kwargs)
        ours = _marked((*args, *kwargs.values()))
        if func is torch.conv2d and args and (ours or _is_plain_image(args[0])):
            weight = args[1] if len(args) > 1 else kwargs["weight"]
            args = laid_out_for(weight, args[0]), *args[1:]
        elif not ours:
            return run(*args, **kwargs)
        elif func not in _BLIND:
            for x in ours:
                # In place, which is safe because nothing can have taken a view of it yet.
                x.data = x.data.contiguous()
                vars(x).pop(_MARK, None)
            return func(*args, **kwargs)
        result = run(*args, **kwargs)
        is_new = isinstance(result, Tensor) and id(result) not in map(id, args)
        if is_new and not result.is_contiguous():
            vars(result)[_MARK] = True
        return result


def laid_out_for(filters: Tensor, images: Tensor) -> Tensor:
    """The filters are copied to the images' layout, which on a CPU few pixels do not repay."""
    if images.ndim != 4 or filters.ndim != 4:
        return images
    are_few = images.is_cpu and compat.untraced(_outweigh, filters, images)
    # Even a ``to`` that does nothing hands the GIL to another device.
    if (images.is_contiguous(), has_channels_last(images)) == (are_few, not are_few):
        return images
    return images.to(memory_format=torch.contiguous_format if are_few else torch.channels_last)


def _outweigh(filters: Tensor, images: Tensor) -> bool:
    return filters.shape[2:] != (1, 1) and filters.numel() > images.numel()


def _is_plain_image(x: Tensor) -> bool:
    return x.ndim == 4 and x.is_floating_point() and x.is_contiguous()


def _marked(arguments: Sequence[Any]) -> list[Tensor]:
    found = []
    for x in arguments:
        if type(x) in _NEVER_MARKED:
            continue
        if isinstance(x, (list, tuple)):
            found += _marked(x)
        elif isinstance(x, Tensor) and hasattr(x, _MARK):
            found.append(x)
    return found
