"""Linear layers on AMD's processors, where oneDNN's kernels are twice as fast as MKL's."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainbridge.engines.torch import compat
from trainbridge.engines.torch.ops.fused import relu_in_place
from trainbridge.engines.torch.ops.linear import linear_by

# oneDNN compiles a kernel for each new shape, in about 1 ms, and gains nothing on a few rows.
_LEAST_ROWS, _LEAST_PRODUCTS = 4, 1 << 22
_LEAST_WEIGHTS = 1 << 16  # In some layer of a model, to pay for watching all its functions.
# An old PyTorch does not say.
_CPU: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
IS_FASTER = "AMD" in _CPU.get("cpu_name", "") and _CPU.get("avx512_f", False)


def would_gain(modules: Iterable[nn.Module]) -> bool:
    sizes = (m.in_features * m.out_features for m in modules if isinstance(m, nn.Linear))
    return IS_FASTER and max(sizes, default=0) >= _LEAST_WEIGHTS


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (IS_FASTER and _suits(input, weight, bias)):
        return functional.linear(input, weight, bias)
    rows = linear_by(_product, input.flatten(0, -2), weight, bias)
    return rows if input.ndim == 2 else rows.unflatten(0, input.shape[:-1])


def linear_in_graphs(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, then_relu: bool = False
) -> Tensor:
    """It can be traced, and needs no more memory for a ReLU."""
    if not (IS_FASTER and compat.untraced(_suits, x, weight, bias)):
        product = functional.linear(x, weight, bias)
        return relu_in_place(product) if then_relu else product
    rows = linear_by(_product, x.flatten(0, -2), weight, bias, then_relu)
    return rows if x.ndim == 2 else rows.unflatten(0, x.shape[:-1])


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled():  # A backward pass that is recorded needs the product's derivative.
        return functional.linear(x, weight, bias)
    # oneDNN takes a matrix or its transpose, and reads a bias as if it had no gaps.
    if not (weight.is_contiguous() or weight.stride() == (1, len(weight))):
        weight = weight.contiguous()
    return compat.onednn_linear(x, weight, None if bias is None else bias.contiguous())


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    # A size is looked at only once the tensor is known to be real, and not an export's symbol.
    if type(x) is not Tensor or torch.compiler.is_compiling() or weight.ndim != 2:
        return False
    if x.numel() * weight.shape[0] < _LEAST_PRODUCTS:
        return False
    if not all(map(_is_plain, (x, weight) if bias is None else (x, weight, bias))):
        return False
    return bool(
        x.shape[:-1].numel() >= _LEAST_ROWS
        and x.shape[-1] == weight.shape[1]
        and (bias is None or bias.shape == weight.shape[:1])
        and torch.backends.mkldnn.enabled
        and not (torch.is_autocast_enabled("cpu") or compat.is_transformed())
    )


def _is_plain(x: Tensor) -> bool:
    is_dense = type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and not x.is_nested
    return is_dense and x.is_cpu and x.dtype is torch.float32
