"""A user's module as a function of its weights."""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import compress, count
from typing import Any

import torch
from torch import Tensor, nn

from trainbridge.engines.contract.native import EDITED, SHARED, NativeWeight, Run
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.copies import lending, scripts
from trainbridge.engines.torch.copies.block_copy import BlockCopy, Slot
from trainbridge.engines.torch.copies.block_state import State
from trainbridge.engines.torch.copies.block_writes import BlockWrites
from trainbridge.engines.torch.copies.statistics import saved_buffers
from trainbridge.engines.torch.device.inputs import InputTypes
from trainbridge.engines.torch.gradients import hooks
from trainbridge.engines.torch.modes import intercept, layout, randomness
from trainbridge.engines.torch.modes.training import (
    has_lazy_layers,
    in_mode,
    prepare_for_training,
    settle_lazy_layers,
)
from trainbridge.engines.torch.modes.value_reads import ValueReads
from trainbridge.engines.torch.ops.operations import NARROW, is_tensor, widened
from trainbridge.errors import TrainBridgeError
from trainbridge.values.outputs import map_tensors
from trainbridge.values.scopes import NOTHING
from trainbridge.values.trees import Tree, call_with, leaves

_HOST = torch.device("cpu")


class NativeFunction:
    def __init__(self, model: nn.Module) -> None:
        prepare_for_training(model)
        self._model = model.to(_HOST)
        saved = {id(place.get()) for place in saved_buffers(model)}
        parameters = dict(model.named_parameters())  # TorchScript's are plain tensors.
        buffers = {name: x for name, x in model.named_buffers() if id(x) in saved}
        self._names, self._own = [*parameters, *buffers], [*parameters.values(), *buffers.values()]
        self._parameters = len(parameters)
        self._ids = {id(x): index for index, x in enumerate(self._own)}
        self._hooked = [i for i, x in enumerate(parameters.values()) if hooks.any_on([x])]
        norms = (x for x in model.modules() if isinstance(x, compat.BatchNorm))
        self._counts = {self._ids.get(id(layer.num_batches_tracked)) for layer in norms}
        self._writes = BlockWrites(self._own, self._parameters)
        self._is_narrow = any(x.dtype in NARROW for x in self._own)
        has_reals = any(x.is_floating_point() for x in self._own)
        self._types = InputTypes(model)
        self._is_script = isinstance(model, torch.jit.ScriptModule)
        self._keeps_types = self._is_script and not has_reals
        self._hides_edits = isinstance(model, torch.jit.ScriptModule) and _writes_data(model)
        # A call rebinds a module's weights, so each device thread has a copy to rebind.
        self._per_thread = threading.local()
        self._idle: dict[tuple[str, torch.device], list[BlockCopy]] = {}  # Those for bare devices.
        self._placed: dict[tuple[int, torch.device], Tensor] = {}
        self._placing = threading.Lock()

    @property
    def written(self) -> frozenset[int]:
        return self._writes.parameters

    @property
    def writes_shared(self) -> bool:
        return self._writes.to_shared

    def argument_names(self) -> list[str]:
        if isinstance(self._model, torch.jit.ScriptModule):
            schema = self._model.forward.schema  # type: ignore[attr-defined]
            return [argument.name for argument in schema.arguments[1:]]
        return list(inspect.signature(self._model.forward).parameters)

    def weights(self) -> list[NativeWeight]:
        described = []
        for index, (name, x) in enumerate(zip(self._names, self._own, strict=True)):
            role: Any = "trainable" if x.requires_grad else "frozen"
            role = role if index < self._parameters else "statistic"
            described.append(NativeWeight(name, role, None if nn.parameter.is_lazy(x) else x))
        return described

    def unsaved(self) -> list[Any]:
        graph = scripts.object_graph_of(self._model)
        return [x for x in (*graph.tensors, *graph.arrays) if id(x) not in self._ids]

    def settle(self, inputs: Tree) -> None:
        if has_lazy_layers(self._model):
            with torch.no_grad():
                settle_lazy_layers(self._model, self._on(_HOST, inputs))

    def model_beside(self, x: Tensor) -> object:
        copy = self._copy("for_calls", x.device)
        copy.unbind()
        return copy.module

    def state_beside(self, x: Tensor) -> State | None:
        return self._copy("for_calls", x.device).state(self._writes.to_other_tensors)

    def take_up(self, state: Any, x: Tensor, for_looks: bool = False) -> None:
        copy = self._copy("for_looks" if for_looks else "for_calls", x.device)
        copy.take_up(state, self._writes.to_other_tensors)

    def save_shared(self, x: Tensor) -> Callable[[], None]:
        return self._writes.save_shared(self._copy("for_calls", x.device).graph())

    def copy_for_sharding(self, device: torch.device) -> tuple[nn.Module, list[Slot]]:
        """Return new layers with the host's weights, and free what calls have left on cards."""
        with self._placing:
            self._per_thread, self._idle, self._placed = threading.local(), {}, {}
        copy = BlockCopy(self._model, self._own, device)
        for table, name, index in copy.slots:
            if index >= self._parameters:
                table[name] = self._own[index].to(device, copy=True)
        return copy.module, copy.slots

    def __call__(
        self, weights: Sequence[Tensor | None], inputs: Tree, training: bool, run: Run | None = None
    ) -> Tree:
        copy = self._copy("for_calls", leaves(inputs)[0].device)
        run = run or call_with
        run = partial(_sparing, copy.encoders, run) if copy.encoders else run
        may_write = copy.has_state and not torch.compiler.is_compiling()
        with self._writes.noting(weights) if may_write else NOTHING:
            return self._run(copy, weights, inputs, training, run)

    def rehearse(
        self, weights: Sequence[Tensor | None], inputs: Tree, training: bool, run: Run | None = None
    ) -> Tree:
        """Neither the weights that it was given nor BatchNorm's counts may look like a state."""
        copy = self._copy("for_calls", leaves(inputs)[0].device)
        given = [
            x.clone() if index in self._counts and x is not None else x
            for index, x in enumerate(weights)
        ]
        try:
            outputs = self._run(copy, given, inputs, training, run or call_with)
        finally:
            bound = copy.unbind()

        def bind_in_backward(x: Tensor) -> Tensor:
            """That may run a checkpointed layer again."""
            if x.grad_fn:
                x.grad_fn.register_prehook(lambda _: copy.bind(bound))
            return x

        with compat.without_function_modes():
            map_tensors(bind_in_backward, outputs, is_tensor)
        return outputs

    def look(
        self, weights: Sequence[Tensor | None], inputs: Tree, training: bool, run: Run | None = None
    ) -> tuple[Tree, bool]:
        """The model gets other handles of the weights' memory, and what it writes is undone."""
        copy = self._copy("for_looks", leaves(inputs)[0].device)
        real = (self._weight(index, x, copy.device) for index, x in enumerate(weights))
        handles = [x.data.requires_grad_(x.requires_grad) for x in real]

        def watched(module: nn.Module, placed: Tree) -> Tree:
            with reads.watching():
                return (run or call_with)(module, placed)

        with self._writes.undoing(copy.graph(), handles) as saved:
            reads = ValueReads(self._model, saved)
            outputs = self._run(copy, handles, inputs, training, watched)
        return outputs, not reads.were_seen

    def _run(
        self,
        copy: BlockCopy,
        given: Sequence[Tensor | None],
        inputs: Tree,
        training: bool,
        run: Run,
    ) -> Tree:
        weights = [self._weight(index, x, copy.device) for index, x in enumerate(given)]
        copy.bind(weights)
        if self._is_script:
            run = partial(_as_djl_calls_it, run, training, self._hides_edits)
        with in_mode(copy.module, copy.modules, training), _intercepting(copy, training):
            outputs = run(copy.module, self._on(copy.device, inputs))
        written = self.written
        for table, name, index in copy.slots:
            if (x := given[index]) is None:
                continue
            may_change = index in written or (training and index >= self._parameters)
            was_narrowed = may_change and weights[index] is not x
            if was_narrowed or table[name] is not weights[index]:  # Replaced, not updated.
                x.data = table[name].detach().to(x.dtype)
        if torch.is_grad_enabled():
            self._require_no_hooks(weights[: self._parameters])
        return map_tensors(widened, outputs, is_tensor) if self._is_narrow else outputs

    def _require_no_hooks(self, parameters: Sequence[Tensor]) -> None:
        """Java adds up, reads and edits the gradients where no hook could run once on them all."""
        by_forward = compress(count(), map(compat.gradient_hooks, parameters))
        for index in (*self._hooked, *by_forward):
            if parameters[index].requires_grad:
                raise TrainBridgeError(
                    f"The parameter {self._names[index]} of a Python block has a hook on its "
                    "gradient, which cannot run in Java. Remove it, and edit that parameter's "
                    "getGradient() in place between backward and step."
                )

    def _weight(self, index: int, given: Tensor | None, device: torch.device) -> Tensor:
        own = self._own[index]
        if given is not None:
            return given.to(own.dtype) if own.dtype in NARROW else given
        if index >= self._parameters:  # The call may write it.
            return own.to(device, copy=True)
        with self._placing:
            if (index, device) not in self._placed:
                self._placed[index, device] = own.detach().to(device)
            return self._placed[index, device]

    def _on(self, device: torch.device, inputs: Tree) -> Tree:
        if not self._is_script:
            return self._types.on(device, inputs)

        def place(x: Tensor, dtype: torch.dtype | None) -> Tensor:
            """DJL casts nothing, but Java holds reals of sixteen bits as float32."""
            return x.to(device, dtype if x.dtype == torch.float32 else None)

        return inputs if self._keeps_types else self._types.map(place, inputs)

    def _copy(self, purpose: str, device: torch.device) -> BlockCopy:
        """Looks have a copy to themselves, since one that changes must be written again."""
        if lending.is_borrowing():
            idle = self._idle.setdefault((purpose, device), [])
            return lending.borrow(idle, partial(BlockCopy, self._model, self._own, device))
        copies: dict[str, BlockCopy] = vars(self._per_thread)
        if purpose not in copies:
            copies[purpose] = BlockCopy(self._model, self._own, device)
        return copies[purpose]


def _sparing(encoders: Sequence[Any], run: Run, module: nn.Module, inputs: Tree) -> Tree:
    """The model must be in its mode already."""
    with intercept.sparing(encoders):
        return run(module, inputs)


def _as_djl_calls_it(
    run: Run, training: bool, hides_edits: bool, script: nn.Module, inputs: Tree
) -> Tree:
    """Also return the inputs that it edits. They are copies, since a graph may yet need its own."""
    given = tuple(x.clone() for x in leaves(inputs))
    before = list(map(compat.version, given))
    with torch.set_grad_enabled(training and torch.is_grad_enabled()):
        outputs = map_tensors(partial(_marked, given), run(script, given), is_tensor)
    edited = {
        f"{EDITED}{i}": x
        for i, x in enumerate(given)
        if x.numel() and (hides_edits or compat.version(x) != before[i])
    }
    return (outputs, edited) if edited else outputs


def _marked(inputs: Sequence[Tensor], output: Tensor) -> Tree:
    """Say which input it is a view of, if any, so that Java has later edits reach both."""
    for index, x in enumerate(inputs):
        if compat.share_memory(x, output):
            is_whole = output is x or (
                compat.base_of(output) is x
                and output.numel() == x.numel()
                and x.is_contiguous()
                and output.stride() == x.view(output.shape).stride()
            )
            return {f"{SHARED}{index}:{'whole' if is_whole else 'part'}:": output}
    return output


def _writes_data(script: torch.jit.ScriptModule) -> bool:
    """Tell whether it may edit an input through ``.data``, which no version counts."""
    for graph in (method.inlined_graph for method in compat.methods_of(script)):
        taken = [node.input() for node in graph.findAllNodes("prim::data")]
        for x in (x for x in taken if x.node().kind() != "prim::GetAttr"):
            aliases, (_, *inputs) = graph.alias_db(), graph.inputs()
            if aliases.has_writers(x) and any(aliases.may_contain_alias(x, y) for y in inputs):
                return True
    return False


@contextmanager
def _intercepting(copy: BlockCopy, training: bool) -> Iterator[None]:
    tables = [intercept.own_dropout()] if randomness.replica_generator() is not None else []
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        tables.append(intercept.recurrence_in_float32())
    elif copy.multiplies and training:  # A mode would keep inference off attention's fused path.
        tables.append(intercept.onednn_linear())
    with ExitStack() as stack:
        if copy.convolves and not torch.compiler.is_compiling():
            stack.enter_context(layout.ChannelsLast())
        if tables and not torch.compiler.is_compiling():
            stack.enter_context(intercept.Intercept(intercept.combined(tables)))
        yield
