"""Replacing each of PyTorch's CUDA kernels, and what each does besides computing."""

import warnings
from functools import cache, partial

import torch

from cards.launch import launch, tensors_in
from cards.machine import machine
from cards.written import WRITTEN, optimizers

# These launch no kernel, so PyTorch's own code can run.
_KEPT = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_use_cudnn_ctc_loss",
    "_use_miopen_ctc_loss",
    "empty",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
}
# These choose their backend themselves, and have no entry of their own for CUDA.
_ADDED = {"aten::convolution", "aten::copy_"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "_addmm_activation"}
# The host waits for these, to learn a size or an answer.
_WAITING = {
    "_unique",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}
_STATISTICS = {"running_mean", "running_var"}  # Written, though no schema says so.


class Kernel:
    """Its methods take a call's arguments by name."""

    def __init__(self, name):
        base, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, base), overload or "default")
        formals = operator._schema.arguments
        self.name, self._base = name, base
        self.names = [formal.name for formal in formals]
        self.outs = {formal.name for formal in formals if formal.is_out}
        self._targets = {formal.name for formal in formals if formal.is_write}
        self.compute = WRITTEN.get(base, operator._op)
        if name == "remainder.Tensor":  # It is handed a number, which this overload refuses.
            self.compute = torch.ops.aten.remainder
        self.is_random = "generator" in self.names or base == "native_dropout"
        self.is_assert = base == "_assert_async"
        self.uses_cublas = base in _PRODUCTS
        self.counts_its_writes = base.startswith("_foreach")
        self._is_optimizer = base in optimizers.KERNELS

    def check(self, arguments):
        if self._is_optimizer:
            optimizers.check(self._base, arguments)

    def targets(self, arguments):
        if arguments.get("training") or self._base.startswith("batch_norm_"):
            return self._targets | _STATISTICS
        if self._is_optimizer and arguments.get("grad_scale") is None:
            return self._targets - {"grads"}
        return self._targets

    def waits(self, arguments):
        if self._base == "repeat_interleave":
            return arguments.get("output_size") is None
        if self._base in ("index", "_index_put_impl_"):
            return _indexing_waits(arguments)
        return self._base in _WAITING


def _indexing_waits(arguments):
    """A mask must be counted, and indices on the host uploaded. Filling under a mask does not."""
    indices, values = tensors_in(arguments["indices"]), arguments.get("values")
    has_mask = any(x.dtype == torch.bool for x in indices)
    fills = values is not None and values.is_cpu and not arguments.get("accumulate")
    if has_mask and fills and len(indices) == 1 and indices[0].is_cuda:
        return False
    return has_mask or any(x.is_cpu for x in indices)


_kernel_named = cache(Kernel)  # At its first call, since most are never called.


def _run(name, /, *args, **kwargs):
    kernel = _kernel_named(name)
    return launch(kernel, dict(zip(kernel.names, args, strict=False), **kwargs))


def _run_natively(native, keys, *args):
    with machine.turn():
        return native.call_boxed(keys, *args)


def _copy(native, keys, target, source, non_blocking=False):
    """Between devices, PyTorch's own code chooses the streams, the events and the waits."""
    with machine.turn():
        if target.device == source.device:
            return _run("copy_", target, source)
        native.call_boxed(keys, target, source, non_blocking)
        if non_blocking and target.is_cpu and target.numel() and not target.is_pinned():
            torch.cuda.current_stream(source.device).synchronize()  # As CUDA does by itself.
        return target


def _foreach(name, one_by_one, keys, /, *args, **kwargs):
    """Lists that span devices take PyTorch's slow path."""
    with torch._C.DisableTorchFunction():
        devices = {x.device for value in args if isinstance(value, list) for x in tensors_in(value)}
    if len(devices) > 1:
        return one_by_one.call_boxed(keys, *args, **kwargs)
    return _run(name, *args, **kwargs)


def replace_all():
    """Return the library of replacements, which are in force for as long as it lives."""
    library, kernel_of = torch.library.Library("aten", "IMPL"), torch.library.get_kernel
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That kernels are being replaced.
        for full in {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_ADDED}:
            space, _, name = full.partition("::")
            base, _, overload = name.partition(".")
            if space != "aten" or base in _KEPT or _is_view(base, overload):
                continue
            if base == "copy_":
                replacement = partial(_copy, kernel_of(full, "CUDA"))
            elif base == "_local_scalar_dense":
                replacement = partial(_run_natively, kernel_of(full, "CUDA"))
            elif base.startswith("_foreach"):
                replacement = partial(_foreach, name, kernel_of(full, "CPU"))
            else:
                replacement = partial(_run, name)
            library.impl(name, replacement, "CUDA", with_keyset=replacement.func is not _run)
    return library


def _is_view(base, overload):
    results = torch._C._get_schema(f"aten::{base}", overload).returns
    return any(result.alias_info and not result.alias_info.is_write for result in results)
