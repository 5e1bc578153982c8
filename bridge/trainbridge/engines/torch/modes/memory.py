"""Where a tensor's values are, by which its views and its detached copies are known."""

import torch
from torch import Tensor


def has_plain_memory(x: Tensor) -> bool:
    is_plain = x.layout is torch.strided and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and not torch.nn.parameter.is_lazy(x)


def memory_of(x: Tensor) -> int:
    return x.untyped_storage().data_ptr() if has_plain_memory(x) else 0
