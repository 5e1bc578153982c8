"""Where a tensor's values are, by which its views and its detached copies are known."""

import torch
from torch import Tensor


def memory_of(x: Tensor) -> int:
    is_plain = x.layout is torch.strided and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
    return x.untyped_storage().data_ptr() if is_plain and not torch.nn.parameter.is_lazy(x) else 0
