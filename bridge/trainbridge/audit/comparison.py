"""One sample, run whole and in shards: their outputs and their gradients."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from trainbridge.audit.joins import Sketch, find_join, is_close
from trainbridge.audit.probe import Portion, Probe
from trainbridge.audit.rule_finding import find_rules, with_free_coefficients
from trainbridge.audit.samples import Sample
from trainbridge.audit.term_rules import Scalar
from trainbridge.audit.writes import (
    has_written_since,
    is_a_log,
    norms_of_weights,
)
from trainbridge.engines.contract.audit import Join, Rehearsal, Trace
from trainbridge.engines.contract.operations import Operations
from trainbridge.engines.contract.program import PassContext
from trainbridge.errors import UnsplittableError, is_fatal_to_card, is_out_of_memory
from trainbridge.values.batch import Batch
from trainbridge.values.outputs import Path, parts_of
from trainbridge.values.trees import Array, Tree

LOSS = object()  # The paths of the loss begin with it.
LOSS_VALUE: Path = LOSS, 0
# A power of two changes no rounding. The lower ones are for float16, which may overflow.
_OTHER_SCALES = 2**10, 2**6, 2**2, 1
_LARGEST_RESULT = 2**24  # Elements, in a sample of more rows than the user's own batch.


class GradientsDifferError(UnsplittableError):
    """The model mixes rows, unless rounding has flipped a ReLU."""


class FewItemsError(UnsplittableError):
    """Too few of these rows have a loss to show how it adds up. More rows may."""


class NoItemsError(FewItemsError):
    """None has, which proves nothing either way."""


class Subject(Protocol):
    def forward(self, context: PassContext, rows: range) -> Tree: ...

    def loss(self, context: PassContext, output: Tree) -> Sequence[Any]:
        """Return nothing for a stock loss, else its value, and any weight that it has."""


class Run(NamedTuple):
    parts: Mapping[Path, Any]  # Sketches, scalars and plain values.
    trace: Trace  # Of the forward pass.
    loss_writes: bool
    loss_has_state: bool
    gradients: dict[str, Array] | None

    @property
    def has_overflowed(self) -> bool:
        return not all(np.isfinite(x).all() for x in (self.gradients or {}).values())


class Comparison:
    """Making one runs the sample. Its checks raise ``UnsplittableError`` with their reason."""

    def __init__(
        self,
        rehearsal: Rehearsal,
        subject: Subject,
        sample: Batch,
        sizes: Sequence[int],
        coin: float,
        expected: Mapping[Path, Join] | None = None,
        gradient_tolerance: float | None = None,
        with_ranks: bool = False,
    ) -> None:
        """If the gradients will be checked from the ``expected`` joins, that is done at once."""
        self.rehearsal, self._subject, self.sample, self.coin = rehearsal, subject, sample, coin
        self._sizes, self._probed, self._gradient_tolerance = sizes, expected, gradient_tolerance
        self._trusted: Mapping[Path, Join] | None = None
        self._with_ranks = with_ranks
        self.all_rows = range(sample.rows)
        self.shards = [range(*ends) for ends in pairwise([0, *accumulate(sizes)])]
        # Kernels for other shapes round differently.
        self.tolerance = 3e-2 if rehearsal.is_rough else 3e-4
        self.whole, self.parts = self._run_all(expected)
        self.joins: dict[Path, Join] = {}
        self.mixed: set[Path] = set()
        for path in {path: None for run in (self.whole, *self.parts) for path in run.parts}:
            self.joins[path], holds = self._join(path)
            self.mixed |= set() if holds else {path}

    @property
    def has_nan(self) -> bool:
        """It would agree with anything."""
        values = self.whole.parts.values()
        return any(
            x.has_nan if isinstance(x, Sketch) else isinstance(x, Scalar) and math.isnan(x.value)
            for x in values
        )

    @property
    def loss_writes(self) -> bool:
        return self.whole.loss_writes

    @property
    def room(self) -> int:
        """How many such rows can be run at once with little memory."""
        largest = self.whole.trace.largest
        return _LARGEST_RESULT * self.sample.rows // largest if largest else 0

    @property
    def route(self) -> Hashable:
        routes = tuple(run.trace.route for run in (self.whole, *self.parts))
        return None if None in routes else routes

    @property
    def norms_of_weights(self) -> frozenset[str]:
        return norms_of_weights(self.whole.trace, [run.trace for run in self.parts])

    def trust_gradients(self, joins: Mapping[Path, Join]) -> None:
        """Those from these joins have been seen to add up, on the same route."""
        self._trusted = joins

    @contextmanager
    def running(
        self, rows: range, coin: float | None = None, meddle: Callable[[], None] | None = None
    ) -> Iterator[tuple[PassContext, Tree]]:
        """Run forward on some rows. The caller restores the rehearsal."""
        chosen = self.coin if coin is None else coin
        with self.rehearsal.running(self.sample, rows, chosen, meddle) as context:
            yield context, self._subject.forward(context, rows)

    def is_in_one_shard(self, path: Path) -> bool:
        """Whether one shard has all of a number and the others none, as with a rare count."""
        whole, *parts = (run.parts.get(path) for run in (self.whole, *self.parts))
        sketches = [x for x in parts if isinstance(x, Sketch) and x.along[0].any()]
        return len(sketches) == 1 and is_close(sketches[0], whole, self.tolerance)

    def differences(self, found: Mapping[Any, Any], wanted: Mapping[Any, Any]) -> list[Any]:
        def plain(x: Any) -> Any:
            return np.array(x.value) if isinstance(x, Scalar) else x

        return [
            key
            for key in {**found, **wanted}
            if not is_close(plain(found.get(key)), plain(wanted.get(key)), self.tolerance / 30)
        ]

    def has_items_in_one_shard(self) -> bool:
        """Rows without items hide what an output is divided by, such as the count of them all."""
        return any(map(_is_blank_but_for_one, self._rows_of_outputs()))

    def require_any_item(self) -> None:
        gradients, outputs = self.whole.gradients, self._rows_of_outputs()
        values = chain((gradients or {}).values(), *outputs)
        if gradients and outputs and not (self._with_ranks or any(x.any() for x in values)):
            raise NoItemsError("the outputs and the gradients were all zero")

    def _rows_of_outputs(self) -> list[list[Array]]:
        """For each output that has rows, and each shard, a number for each row."""
        axes = ((path, axis) for path, axis in self.joins.items() if isinstance(axis, int))
        return [[run.parts[path].along[axis] for run in self.parts] for path, axis in axes]

    def reports_in_order(self) -> bool:
        """Whether forward puts anything outside the model, but in a set."""
        trace = self.whole.trace
        sets = {id(holder) for holder in trace.outside if isinstance(holder, set)}
        return any(holder not in sets for (holder, *_), _ in trace.reported)

    def is_stateless(self) -> bool:
        trace = self.whole.trace
        is_shared = trace.wrote_shared or self.loss_writes or not all(map(is_a_log, trace.outside))
        return not (trace.has_state or is_shared)

    def keeps_rows_apart_throughout(self) -> bool:
        """Each result is of the rows or of the weights alone. One that is zero shows nothing."""
        each = [run.trace.norms or () for run in (self.whole, *self.parts)]
        if len({len(norms) for norms in each}) > 1 or not (self.parts and each[0]):
            return False
        whole, *parts = np.array(each)
        is_close_to = partial(np.isclose, b=whole, rtol=self.tolerance, atol=0)
        adds_up = is_close_to(np.linalg.norm(parts, axis=0)) | is_close_to(parts).all(0)
        return bool(adds_up.all() and whole.all())

    def has_statistics(self) -> bool:
        written = self.whole.trace.written.values()
        return bool(self.collectives) or any(each.join != "same" for each in written)

    def averages_statistics(self) -> bool:
        return any(each.join == "mean" for each in self.whole.trace.written.values())

    def check_gradients(self, joins: Mapping[Path, Join]) -> None:
        if self._gradient_tolerance is None or joins == self._trusted:  # Inference has none.
            return
        runs = (self.whole, self.parts) if joins == self._probed else self._run_all(joins)
        if (name := self._first_to_differ(*runs)) is None:
            return
        if self._guesses_scale(joins) and not self._first_to_differ(*self._run_scaled(joins, 1)):
            raise UnsplittableError(
                f"backward clips or normalises the gradient on its way to {name}, and a shard "
                "cannot know that one's scale"
            )
        raise GradientsDifferError(
            f"the shards' gradients of {name} do not add up to the whole batch's, so the model "
            "mixes rows"
        )

    def _guesses_scale(self, joins: Mapping[Path, Join]) -> bool:
        """A shard may begin its backward before the loss's divisor is known. That must not show."""
        return self._with_ranks or LOSS_VALUE in joins

    def _first_to_differ(self, whole: Run, parts: Sequence[Run]) -> str | None:
        if not whole.gradients:
            return None
        wanted, found = whole.gradients, [run.gradients or {} for run in parts]
        # A gradient that should be zero is only noise.
        floor = 1e-2 * max(float(np.linalg.norm(x)) for x in wanted.values())
        bound = 0.15 if self.rehearsal.is_rough else self._gradient_tolerance or 0
        for name in sorted({name for each in (wanted, *found) for name in each}):
            own = wanted.get(name, np.zeros(1))
            gap = np.linalg.norm(sum(each.get(name, 0) for each in found) - own)
            if gap > bound * max(floor, float(np.linalg.norm(own))):
                return name
        return None

    def _run_all(self, joins: Mapping[Path, Join] | None) -> tuple[Run, list[Run]]:
        for scale in _OTHER_SCALES if joins and self._guesses_scale(joins) else (1,):
            whole, parts = self._run_scaled(joins, scale)
            if whole.has_overflowed or not any(run.has_overflowed for run in parts):
                break
        return whole, parts

    def _run_scaled(self, joins: Mapping[Path, Join] | None, scale: float) -> tuple[Run, list[Run]]:
        """The shards' backward passes are scaled, and the whole sample's is not."""
        probe = Probe(joins) if joins else None
        whole = self._run(self.all_rows, probe)
        self.collectives = self.rehearsal.collectives
        parts = []
        for rows in self.shards if len(self.shards) > 1 else ():
            parts.append(self._run(rows, probe, scale))
            if self.rehearsal.collectives != self.collectives:
                raise other_layers()
        return whole, parts

    def _run(self, rows: range, probe: Probe | None, scale: float = 1) -> Run:
        rehearsal = self.rehearsal
        try:
            with self.running(rows) as (context, output):
                self._ops: Operations = context.ops
                tensors, trace = parts_of(output, context.ops.is_tensor), rehearsal.trace()
                parts = self.read(context, tensors)  # Before the loss can edit them.
                of_loss = self.loss(context, output, rows)
                parts |= self.read(context, of_loss)
                after = rehearsal.trace() if of_loss else trace
                taken = {n: x for n, x in after.written.items() if x.join == "gradient"}
                trace = trace._replace(written={**trace.written, **taken})
                writes = has_written_since(trace, after)
                logs = len(after.outside) > len(trace.outside)
                portion = Portion(rows, self.sample.rows)
                with rehearsal.unwatched():
                    scalar: Any = probe and probe.scalar(context, tensors | of_loss, parts, portion)
                    scalar = scalar if scalar is None or scale == 1 else scalar * scale
                gradients = None if scalar is None else rehearsal.gradient_sketch(scalar)
                gradients = gradients and {name: x / scale for name, x in gradients.items()}
                trace = trace._replace(
                    largest=after.largest, reads_values=after.reads_values, route=after.route
                )
                return Run(parts, trace, writes, writes or logs, gradients)
        finally:
            rehearsal.restore()

    def loss(self, context: PassContext, output: Tree, rows: range) -> dict[Path, Any]:
        try:
            return {(LOSS, i): x for i, x in enumerate(self._subject.loss(context, output))}
        except Exception as error:
            if rows == self.all_rows or is_fatal_to_card(error) or is_out_of_memory(error):
                raise
            return {}  # It needs the whole batch, and may yet get it.

    def outputs(self, context: PassContext, output: Tree) -> dict[Path, Any]:
        return self.read(context, parts_of(output, context.ops.is_tensor))

    def read(self, context: PassContext, tensors: Mapping[Path, Any]) -> dict[Path, Any]:
        ops = context.ops

        def read(x: Any) -> Any:
            if not ops.is_tensor(x):
                return Sketch.of(x) if _is_numeric(x) else x
            if ops.is_scalar(x) and "float" in str(x.dtype):
                return Scalar.of(ops, x, context.terms_of(x))
            return Sketch.of(ops.to_numpy(x))

        with self.rehearsal.unwatched():
            return {path: read(x) for path, x in tensors.items()}

    def _join(self, path: Path) -> tuple[Join, bool]:
        whole, parts = self.whole.parts.get(path), [run.parts.get(path) for run in self.parts]
        if not parts:
            return "never", False
        if all(isinstance(x, Scalar) for x in (whole, *parts)):
            join, holds = find_rules(self._ops, whole, parts, self._sizes, self.tolerance)  # type: ignore[arg-type]
            return with_free_coefficients(join) if self.rehearsal.drew else join, holds
        # MXNet's scalars look like one row's values.
        parts = [Sketch.of(np.array([x.value])) if isinstance(x, Scalar) else x for x in parts]
        return find_join(whole, parts, self._sizes, self.tolerance)


Compare = Callable[[Sample], Comparison]


def other_layers() -> UnsplittableError:
    return UnsplittableError(
        "which BatchNorm layers run depends on the rows or on chance, so they cannot be "
        "synchronised"
    )


def _is_blank_but_for_one(shards: Sequence[Array]) -> bool:
    """Rows without items are zero, or else all alike."""
    for index, own in enumerate(shards):
        rest = np.concatenate([*shards[:index], *shards[index + 1 :]])
        blank = rest[0] if len(rest) > 1 else 0
        if (rest == blank).all() and (own != blank).any():
            return True
    return False


def _is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
