"""Every private name of PyTorch that the engine uses, so that a new release is checked here."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._autograd import _get_sequence_nr
from torch.autograd.graph import _engine_run_backward
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch, _pytree

# One kernel for many tensors.
foreach_add_, foreach_mul_ = torch._foreach_add_, torch._foreach_mul_
foreach_copy_, foreach_zero_ = torch._foreach_copy_, torch._foreach_zero_
foreach_clamp_min_, foreach_clamp_max_ = torch._foreach_clamp_min_, torch._foreach_clamp_max_
foreach_norm, foreach_lerp_ = torch._foreach_norm, torch._foreach_lerp_
fused_sgd_, fused_adam_, fused_adamw_ = torch._fused_sgd_, torch._fused_adam_, torch._fused_adamw_
flatten, unflatten = torch._C._nn.flatten_dense_tensors, torch._C._nn.unflatten_dense_tensors

without_function_modes = torch._C.DisableTorchFunction
without_dispatch_modes = _python_dispatch._disable_current_modes
keeping_version = torch.autograd.grad_mode._unsafe_preserve_version_counter
is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor  # As under vmap.
is_under_torch_func = torch._C._are_functorch_transforms_active

tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only

# The bases of layers.
BatchNorm, NormBase = nn.modules.batchnorm._BatchNorm, nn.modules.batchnorm._NormBase
Convolution, Dropout = nn.modules.conv._ConvNd, nn.modules.dropout._DropoutNd

# Of a module.
own_modules, own_parameters = attrgetter("_modules"), attrgetter("_parameters")
own_buffers, unsaved_buffers = attrgetter("_buffers"), attrgetter("_non_persistent_buffers_set")
forward_hooks = attrgetter("_forward_pre_hooks", "_forward_hooks")
compiled = attrgetter("_c")  # Of a TorchScript one.
RNN_CACHES = "_flat_weights", "_flat_weight_refs"

# Of a tensor.
version, base_of = attrgetter("_version"), attrgetter("_base")
gradient_hooks = attrgetter("_backward_hooks")
accumulation_hooks = attrgetter("_post_accumulate_grad_hooks")
is_view = Tensor._is_view
sparse_indices = Tensor._indices

step_hooks = attrgetter("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")

next_node_number: Callable[[], int] = _get_sequence_nr

HAS_EXTERNAL_EVENTS = "external" in torch.cuda.Event.__new__.__code__.co_varnames


class FunctionMode(TorchFunctionMode):
    def __init_subclass__(cls) -> None:
        _never_compile_alone(cls.__torch_function__)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()  # type: ignore[no-untyped-call]
        _never_compile_alone(cls.__torch_dispatch__)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Else its first use would import Dynamo, which takes seconds."""
        return False


def _never_compile_alone(handler: Callable[..., Any]) -> None:
    """Where Dynamo gives up on a caller, it would compile a mode's handler for one of a tensor's
    methods, and run that in place of others. It can still trace the handler within a caller.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(handler.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(handler.__code__)


def methods_of(script: torch.jit.ScriptModule) -> list[Any]:
    """The wrapper hides some, such as a Sequential's ``__len__``, behind its own."""
    return list(map(compiled(script)._get_method, compiled(script)._method_names()))


def share_memory(x: torch.Tensor, y: torch.Tensor) -> bool:
    native: Any = torch._C
    return x.layout == y.layout == torch.strided and native._is_alias_of(x, y)


def schema_of(op: Any) -> tuple[str, list[Any]]:
    return op._opname, op._schema.arguments


def without_memory(kind: type[Tensor], like: Tensor) -> Tensor:
    made: Tensor = kind._make_wrapper_subclass(
        kind, like.shape, dtype=like.dtype, device=like.device
    )
    return made


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def backward(outputs: tuple[Tensor, ...], gradients: tuple[Tensor, ...]) -> None:
    """``Tensor.backward`` would suspend function modes, which a recomputed forward pass needs."""
    if outputs:
        _engine_run_backward(
            outputs, gradients, False, False, (), allow_unreachable=True, accumulate_grad=True
        )


def apply(function: type[torch.autograd.Function], *arguments: Any) -> Tensor:
    """``Function.apply`` first searches the arguments in Python, for the sake of ``torch.func``."""
    base: Any = function if is_under_torch_func() else super(torch.autograd.Function, function)
    output: Tensor = base.apply(*arguments)
    return output


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_transformed() -> bool:
    """Tell whether something is at work that knows only PyTorch's own functions."""
    return bool(
        torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or is_under_torch_func()
        # Checkpointing may compute a layer again where our function modes are suspended.
        or torch._C._autograd._top_saved_tensors_default_hooks(False)
        or torch.autograd.forward_ad._current_level >= 0
    )


def traced(function: Callable[..., Any], examples: Sequence[Tensor]) -> Callable[..., Any]:
    """TorchScript's interpreter, without its optimiser, whose fused kernels round differently."""

    def run(*tensors: Tensor) -> Any:
        optimises = torch._C._get_graph_executor_optimize(False)  # It sets the flag, too.
        try:
            return recorded(*tensors)
        finally:
            torch._C._set_graph_executor_optimize(optimises)

    # The tracer tells tensors apart by identity, so each must be an object of its own.
    apart = tuple(x.detach() for x in examples)
    trace: Any = torch._C._create_function_from_trace
    recorded = trace("stretch", function, apart, lambda _: "", True, False, [])
    return run


def untraced(function: Callable[..., Any], *arguments: Any) -> Any:
    """In this call sizes are plain numbers, even while a tracer records."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return function(*arguments)
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return product


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None


def source_of_forward(module: nn.Module) -> str:
    """Name the Python module that defines its class's forward. Asking a script's class raises."""
    return "" if isinstance(module, torch.jit.ScriptModule) else type(module).forward.__module__


def script_attributes(script: torch.jit.ScriptModule) -> list[tuple[str, Any]]:
    iterators = torch._C._jit_debug_module_iterators(script._c)  # type: ignore[attr-defined]
    return list(iterators["named_attributes"])


def has_own_step(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether anything but a scheduler has replaced the ``step`` of this very object."""
    step = vars(optimizer).get("step")
    if step is None:
        return False
    wrapped = getattr(step, "__wrapped__", None)
    return not (hasattr(step, "_wrapped_by_lr_sched") and wrapped is type(optimizer).step)


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """A scheduler warns if it has not seen its optimizer step."""
    vars(optimizer)["_opt_called"] = True


def cuda_architectures() -> list[str]:
    """``torch.cuda.get_arch_list`` would start CUDA."""
    return (torch._C._cuda_getArchFlags() or "").split() if torch.version.cuda else []


def end_allocating_to_pool(device: torch.device, pool: Any) -> None:
    with suppress(AttributeError, RuntimeError):  # It has ended already, or PyTorch is old.
        torch._C._cuda_endAllocateToPool(device.index, pool)


def profiling_all_threads() -> Any:
    """Return the profiler's setting for that, if this PyTorch has one."""
    try:
        return torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
    except TypeError:
        return None


def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)


def gathers_in_sixteen_bits(layer: Any) -> bool:
    """Of a layer that ``fully_shard`` has wrapped."""
    return layer._get_fsdp_state()._mp_policy.param_dtype in (torch.float16, torch.bfloat16)


def parts_in_graphs(layer: Any) -> list[object]:
    """Return a sharded layer's groups, and its gathered weights, which last from pass to pass."""
    groups = layer._get_fsdp_state()._fsdp_param_groups
    weights = (x for group in groups for x in group.fsdp_params)
    return [*groups, *(getattr(x, "_unsharded_param", x) for x in weights)]


def part_at(node: Any) -> object:
    """Return the weight that a node adds to, or the group whose backward it ends, if either."""
    is_a_leaf = type(node).__name__ == "AccumulateGrad"
    return node.variable if is_a_leaf else getattr(node, "param_group", None)
