"""Following how a scalar is made: of which sums and means, times and over what.

Every operator is called through one function of MXNet's, which is wrapped here.
"""

import json
import re
import sys
import threading
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import autograd
from mxnet.ndarray import register

from trainbridge.audit.term_rules import number
from trainbridge.engines.common.read_counts import ReadCounts
from trainbridge.engines.common.terms import (
    MOST_TERMS,
    are_made_of,
    combined,
    epsilon_in,
    negated,
    with_factor,
)
from trainbridge.engines.contract.operations import Tensor
from trainbridge.engines.contract.terms import UNSEEN, Factor, Term
from trainbridge.engines.mxnet import operations
from trainbridge.engines.mxnet.interfaces import for_us
from trainbridge.engines.mxnet.runtime import Node, handle_of
from trainbridge.values.trees import Array

_OPERATORS = {
    "add": "broadcast_add elemwise_add _plus_scalar _npi_add _npi_add_scalar",
    "add_n": "add_n",
    "sub": "broadcast_sub elemwise_sub _minus_scalar _npi_subtract _npi_subtract_scalar",
    "rsub": "_rminus_scalar _npi_rsubtract_scalar",
    "neg": "negative _npi_negative",
    "mul": "broadcast_mul elemwise_mul _mul_scalar _npi_multiply _npi_multiply_scalar",
    "div": "broadcast_div elemwise_div _div_scalar _npi_true_divide _npi_true_divide_scalar",
    "sum": "sum _np_sum",
    "mean": "mean _npi_mean",
    "norm": "norm",
    "clamp": "_maximum _maximum_scalar broadcast_maximum clip _npi_maximum _npi_maximum_scalar",
    "gt": "_greater_scalar _npi_greater_scalar",  # As by ``max(count, 1)``.
    "lt": "_lesser_scalar _npi_less_scalar",
    "eq": "_equal_scalar _npi_equal_scalar",
    "same": "Cast _copy _copyto Reshape squeeze _np_copy _np_reshape _np_squeeze",
}
_WITHOUT_GRADIENT = re.compile("equal|greater|less|logical|argm|BlockGrad|ones_like|zeros_like")
_REDUCTIONS = "sum", "mean", "norm"
_Factors = tuple[Factor, ...]
_value = partial(number, operations)
_KINDS = {handle_of(name): kind for kind, names in _OPERATORS.items() for name in names.split()}


class TermTape:
    """A single number is a scalar once all the axes have been reduced. Before, it is one row's."""

    def __init__(self) -> None:
        # By id, each with the array itself, so that the id stays its own.
        self._scalars: dict[int, tuple[Tensor, Sequence[Term]]] = {}
        self._arrays: dict[int, tuple[Tensor, _Factors]] = {}
        self._clamped: dict[int, tuple[Tensor, float]] = {}  # A count's core, and what it was.
        self._divisors: list[Sequence[Term]] = []
        self._reads = ReadCounts(_value)
        self.largest = 0  # Of the results, in elements.

    def terms_of(self, x: Any, has_rows: bool) -> Sequence[Term]:
        """Only a plain sum keeps its origin, for where no audit can run."""

        def is_plain(term: Term) -> bool:
            is_scaled = any(factor.divides or factor.is_inside for factor in term.factors)
            return term.origin == "number" or (term.origin == "sum" and has_rows and not is_scaled)

        if not isinstance(x, mx.nd.NDArray):
            return [Term(x, UNSEEN)]
        of_one_row = Term(x, "mean", 1, (*self.factors_of(x), Factor(1.0, True, True, True)), 1)
        terms = self._terms(x) or [of_one_row]
        return [term if is_plain(term) else term._replace(origin=UNSEEN) for term in terms]

    def factors_of(self, x: Any) -> _Factors:
        return self._arrays.get(id(x), (None, ()))[1]

    def set_factors(self, x: Tensor, factors: Sequence[Factor]) -> None:
        self._note(x, tuple(factors))

    def carry(self, x: Tensor, converted: Tensor) -> Tensor:
        """Return the second, which is the first as MXNet's other kind of array."""
        self._note(converted, self._terms(x) or self.factors_of(x))
        return converted

    def record(self, kind: str, operands: Sequence[Any], options: Any, result: Tensor) -> None:
        (x, *others), self.largest = operands, max(self.largest, size := result.size)
        if kind == "add_n" and all(map(self._terms, operands)):
            terms = [term for each in operands for term in self._terms(each)]
            self._note(result, terms if len(terms) <= MOST_TERMS else [Term(_copy(result))])
            return
        if kind in ("mul", "add") and others and self._is_the_term(others[0], x):
            x, others = others[0], [x]
        other = float(options["scalar"]) if "scalar" in options else next(iter(others), None)
        if kind in ("gt", "lt", "eq") and are_made_of(self._terms(x), "sum"):
            self._reads.follow_comparison(kind, x, other, result)
        if size == 1 and self._terms(x):
            note: Any = self._of_scalar(kind, x, other)
            is_followed = note and len(note) <= MOST_TERMS
            self._note(result, note if is_followed else self._unfollowed(kind, x, other, result))
        elif kind in _REDUCTIONS and _takes_all_axes(x, options):
            factors = self._of_array(kind, x, None, result) or ()
            self._note(
                result, [Term(_copy(result), kind, x.size, factors, len(x) if x.ndim else 1)]
            )
        else:
            self._note(result, self._of_array(kind, x, other, result))

    def record_read(self, x: Tensor, values: Array) -> None:
        if terms := self._terms(x):
            count = values.item() if are_made_of(terms, "sum") else self._before_clamp(x)
            self._reads.follow_read(x, count, float(values.item()))
        elif np.isin(values, (0, 1)).all():
            self._reads.follow_marks(values)

    def _of_scalar(self, kind: str, x: Tensor, other: Any) -> Sequence[Term] | None:
        terms = self._terms(x)
        if kind in ("same", "sum", "mean", "neg"):
            return negated(terms) if kind == "neg" else terms
        if kind in ("mul", "div"):
            factor = self._factor(other, kind == "div", terms)
            if factor and isinstance(other, float) and (kind == "div" or other == 1):
                factor = self._reads.described(factor, x, terms)
            return factor and with_factor(terms, factor)
        if kind not in ("add", "sub", "rsub"):
            return None
        if isinstance(other, float):
            return combined(kind, terms, [Term(other, "number")] if other else [])
        return combined(kind, terms, theirs) if (theirs := self._terms(other)) else None

    def _unfollowed(self, kind: str, x: Tensor, other: Any, result: Tensor) -> list[Term]:
        if kind in ("add", "sub", "mul") and not (isinstance(other, float) or self._terms(other)):
            return []  # The other may be a row's.
        term = Term(_copy(result))
        if kind == "clamp" and result is not x and are_made_of(self._terms(x), "sum"):
            self._clamped[id(term.core)] = term.core, _value(x)
        return [term]

    def _of_array(self, kind: str, x: Tensor, other: Any, result: Tensor) -> _Factors | None:
        """Return what it has been multiplied and divided by, or None if that is lost."""
        factors = self.factors_of(x)
        if kind == "mean" and result.size:
            return *factors, Factor(float(x.size // result.size), True, True, True)
        if kind in ("mul", "div") and (isinstance(other, float) or self._terms(other)):
            factor = self._factor(other, kind == "div", ())
            return factor and (*factors, factor._replace(is_inside=True, is_exact=False))
        if kind in ("add", "sub"):  # A tensor that divides both sides divides their sum.
            sources = {factor.source for factor in self.factors_of(other)} - {None}
            return tuple(factor for factor in factors if factor.source in sources)
        if kind == "mul":
            return *factors, *self.factors_of(other)
        return factors if kind in ("sum", "same", "neg") else None

    def _factor(self, x: Any, divides: bool, of: Sequence[Term]) -> Factor | None:
        if isinstance(x, float):
            return Factor(x, divides)
        if _has_gradient(x):
            return None
        terms, value = self._terms(x), _value(x)
        is_count, is_ratio = are_made_of(terms, "sum"), divides and are_made_of(terms, "mean")
        factor = Factor(value, divides, False, is_count or is_ratio, True, is_ratio=is_ratio)
        if not (divides and terms):
            return factor
        self._divisors.append(terms)
        if not of:
            return factor._replace(source=id(terms))
        factor = factor._replace(source=id(terms), epsilon=epsilon_in(terms) if is_count else 0.0)
        if (count := self._before_clamp(x)) is None:
            return factor
        if count == value or not (count or any(_value(each.core) for each in of)):
            return factor._replace(value=count, is_unclamped=True)  # It has changed nothing.
        return factor._replace(clamped_from=count)

    def _before_clamp(self, x: Tensor) -> float | None:
        """It is scaled as the clamped count has been since."""
        term, *others = self._terms(x)
        core, count = self._clamped.get(id(term.core), (None, 0.0))
        if core is None or others:
            return None
        return count * (_value(x) / _value(core) if count and term.factors else 1)

    def _is_the_term(self, x: Tensor, beside: Tensor) -> bool:
        """Of two sides, an array comes before a scalar, and that before its coefficient."""
        if x.size != beside.size or not self._terms(x):
            return bool(x.size > beside.size)
        return not self._terms(beside) or (not _has_gradient(beside) and _has_gradient(x))

    def _terms(self, x: Any) -> Sequence[Term]:
        return self._scalars.get(id(x), (None, ()))[1]

    def _note(self, x: Tensor, note: Any) -> None:
        self._scalars.pop(id(x), None)
        self._arrays.pop(id(x), None)
        if note:
            (self._arrays if isinstance(note, tuple) else self._scalars)[id(x)] = x, note
            # Arrays take no weak references. These two are the entry's and the argument's.
            self._arrays = {k: e for k, e in self._arrays.items() if sys.getrefcount(e[0]) > 2}


class _ThisThread(threading.local):
    tape: TermTape | None = None


_this_thread = _ThisThread()
_invoke = register._imperative_invoke
_as_numpy, _reshape = mx.nd.NDArray.asnumpy, mx.nd.NDArray.reshape


@contextmanager
def following(tape: TermTape | None) -> Iterator[None]:
    outer, _this_thread.tape = _this_thread.tape, tape
    try:
        yield
    finally:
        _this_thread.tape = outer


def is_following() -> bool:
    return _this_thread.tape is not None


def _invoke_and_record(handle: int, arrays: Any, keys: Any, values: Any, *rest: Any) -> Any:
    result = _invoke(handle, arrays, keys, values, *rest)
    if (tape := _this_thread.tape) and arrays and isinstance(result, mx.nd.NDArray):
        with following(None):  # Its own operations are not the user's.
            options = dict(zip(keys, values, strict=True))
            tape.record(_KINDS.get(handle, ""), arrays, options, result)
    return result


@wraps(_as_numpy)
def _read_and_record(x: Tensor) -> Array:
    values: Array = _as_numpy(x)
    if tape := _this_thread.tape:
        with following(None):
            tape.record_read(x, values)
    return values


@wraps(_reshape)
def _reshape_and_record(x: Tensor, *shape: Any, **named: Any) -> Tensor:
    """It calls no operator, though a symbol's does."""
    result = _reshape(x, *shape, **named)
    if tape := _this_thread.tape:
        with following(None):
            tape.record("same", [x], {}, result)
    return result


def nodes_to_follow(
    nodes: Sequence[Node], heads: Iterable[int], weights: Mapping[int, Any]
) -> tuple[set[int], set[int]]:
    """Go back from a graph's outputs as far as the results of layers, which have no terms.

    Also return all that makes those of these results which no trained weight has reached.
    """
    plain, trained = set(weights), {i for i, p in weights.items() if p.grad_req != "null"}
    for i, node in enumerate(nodes):
        inputs = [j for j, *_ in node["inputs"]]
        if not trained.isdisjoint(inputs):
            trained.add(i)
        if not inputs or _WITHOUT_GRADIENT.search(node["op"]):
            continue
        kind, each = _KINDS.get(handle_of(node["op"])), [j in plain for j in inputs]
        is_scaled = kind in ("mul", "div") and each != [True, True]
        is_whole = "subgraphs" in node  # A loop or a branch runs only inside a graph.
        if is_whole or (any(each) and not (is_scaled or kind in _REDUCTIONS)):
            plain.add(i)
    reached = _upstream(nodes, set(heads), plain)
    frozen = _upstream(nodes, reached & plain - trained, ())
    return {i for i in reached - plain if nodes[i]["op"] != "null"}, frozen


def _upstream(nodes: Sequence[Node], found: set[int], ends: Container[int]) -> set[int]:
    for i in reversed(range(len(nodes))):
        if i in found and i not in ends:
            found.update(j for j, *_ in nodes[i]["inputs"])
    return found


register._imperative_invoke = _invoke_and_record
mx.nd.NDArray.asnumpy, mx.nd.NDArray.reshape = _read_and_record, _reshape_and_record


def _takes_all_axes(x: Tensor, options: Any) -> bool:
    axes = options.get("axis")
    return axes is None or (np.size(axes) in (0, x.ndim) and not options.get("exclude"))


def _has_gradient(x: Tensor) -> bool:
    if not autograd.is_recording():
        return False
    try:
        graph = json.loads(autograd.get_symbol(x).tojson())
    except mx.MXNetError:  # It was made outside the recording.
        return False
    has_one: list[bool] = []
    for node in graph["nodes"]:
        passes_one_on = not _WITHOUT_GRADIENT.search(node["op"])
        is_weight = node["op"] == "null" and node["name"].startswith("var")
        has_one.append(is_weight or (passes_one_on and any(has_one[i] for i, *_ in node["inputs"])))
    return has_one[int(graph["heads"][0][0])]


def _copy(x: Tensor) -> Tensor:
    """Models add to their losses in place. Sixteen bits are too few for a sum."""
    return operations.widened(for_us(x)).copy()
