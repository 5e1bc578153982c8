"""Moving tensors between devices without making the host wait."""

import threading

import torch
from torch import Tensor

_copy_streams = threading.local()  # A device has one thread, so this is one stream per replica.


def converted(x: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    if x.device == device and dtype in (None, x.dtype):
        return x
    return _upload(x, device, dtype) if x.is_cpu and device.type == "cuda" else x.to(device, dtype)


def _upload(x: Tensor, device: torch.device, dtype: torch.dtype | None) -> Tensor:
    # PyTorch's pinned allocator hands a block out again once the copy from it has ended.
    staged = torch.empty_like(x, dtype=dtype, pin_memory=True).copy_(x)
    streams = vars(_copy_streams)
    if str(device) not in streams:
        streams[str(device)] = torch.cuda.Stream(device)
    copying, computing = streams[str(device)], torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        uploaded = staged.to(device, non_blocking=True)
    computing.wait_stream(copying)
    uploaded.record_stream(computing)
    return uploaded
