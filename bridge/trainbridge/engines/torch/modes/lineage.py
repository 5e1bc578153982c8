"""Following what each tensor is made of: which weights, and which pieces of the data."""

import inspect
import itertools
import re
import threading
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from trainbridge.engines.contract.terms import Lineage
from trainbridge.engines.torch import compat

_SELECTING = (
    "__getitem__ select narrow unbind split split_with_sizes tensor_split chunk index_select "
    "masked_select"
)
_FILLING = "zeros ones full"
_SELECTIONS = frozenset(_SELECTING.split())
_CONSTANTS = frozenset(
    ["eye", "arange", "linspace"]
    + [form.format(name) for name in _FILLING.split() for form in ("{}", "new_{}", "{}_like")]
)
_FROM_PYTHON = "tensor", "as_tensor", "new_tensor"
_COPIES = "clone", "float", "to"
_EQUALITIES = "eq", "__eq__"
# Any other way to make one number of many is taken to add them up.
_NOT_ADDING = re.compile(
    r"getitem|select|take|gather|unbind|iter|(a?m(ax|in))+|kthvalue|(nan)?(mean|median|quantile)"
    r"|(std|var)(_mean)?|.*logsumexp|cosine_similarity|new_.*|.*(_loss|cross_entropy|kl_div).*"
)
_KEEPING_SUMS = re.compile(
    r"i?pow|square|[ir]?mul|neg|abs|clamp.*|clip|relu|where|m(ax|in)(imum)?|clone|float"
)
_CASTS = "to", "type_as"  # A second tensor lends only its type.


class _ThreadState(threading.local):
    tracer: "_Tracer | None" = None


_this_thread = _ThreadState()


@contextmanager
def following_lineage(only_sites: bool) -> Iterator[None]:
    before, _this_thread.tracer = _this_thread.tracer, (tracer := _Tracer(only_sites))
    try:
        with tracer:
            yield
    finally:
        _this_thread.tracer = before


def is_followed() -> bool:
    return _this_thread.tracer is not None


def lineage_of(x: Any) -> Lineage | None:
    tracer = _this_thread.tracer
    if not (tracer and isinstance(x, Tensor)):
        return None
    lineage = tracer.of(x)
    if tracer.saw_all:
        return lineage
    return Lineage(pieces=1, site=lineage.site, may_be_sum=lineage.may_be_sum, is_partial=True)


class _Tracer(compat.FunctionMode):
    def __init__(self, only_sites: bool) -> None:
        super().__init__()
        self.saw_all = not only_sites
        self._known: dict[int, tuple[weakref.ref[Tensor], Lineage]] = {}
        self._bits: dict[Hashable, int] = {}

    def of(self, x: Tensor) -> Lineage:
        """What was made out of sight is data, unless it is a weight."""
        reference, lineage = self._known.get(id(x), (None, Lineage()))
        if not (reference and reference() is x):
            bit = self._bit(object())
            is_unseen_scalar = self.saw_all and x.ndim == 0 and x.is_floating_point()
            data = Lineage(pieces=bit, may_be_sum=is_unseen_scalar)
            lineage = Lineage(weights=bit) if isinstance(x, nn.Parameter) else data
            self._known[id(x)] = weakref.ref(x), lineage
        return lineage

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            self.saw_all = False
            return result
        if not self.saw_all and not (isinstance(result, Tensor) and result.ndim == 0):
            return result
        name = getattr(func, "__name__", "")
        if made := _tensors([args[0] if name == "__setitem__" else result]):
            with compat.without_function_modes():
                self._record(name, args, kwargs or {}, made)
        return result

    def _record(
        self, name: str, args: Sequence[Any], named: Mapping[str, Any], made: Sequence[Tensor]
    ) -> None:
        given = _tensors([*args, *named.values()])
        is_number = name in _FROM_PYTHON and args and isinstance(args[-1], (int, float))
        common = Lineage() if name in _CONSTANTS or is_number else self._joined(given)
        if name in _EQUALITIES and (picked := _number_in(args[1:])) is not None:
            common = common._replace(masks=common.masks | self._bit(("mask", picked)))
        elif name == "grad":
            common = common._replace(order=common.order + 1)
        for x in made:
            if isinstance(x, nn.Parameter):
                continue
            lineage = self._selected(common, args, x) if name in _SELECTIONS and args else common
            if x.ndim == 0 and x.is_floating_point():
                copied = self.of(given[0]).site if name in _COPIES else None
                may_be_sum = named.get("reduction") == "sum" or self._may_make_a_sum(name, given)
                lineage = lineage._replace(site=copied or _call_site(), may_be_sum=may_be_sum)
            self._known[id(x)] = weakref.ref(x), lineage
            is_written = given and x is given[0] and name.endswith("_")
            if is_written and (base := compat.base_of(x)) is not None:
                self._known[id(base)] = weakref.ref(base), self._joined([base, x])

    def _may_make_a_sum(self, name: str, given: Sequence[Tensor]) -> bool:
        name = name.strip("_")
        if name in _CASTS:
            return self.of(given[0]).may_be_sum
        if any(x.numel() > 1 for x in given):
            return not (name in _CONSTANTS or _NOT_ADDING.fullmatch(name))
        # Beside what the model has made of the data, another scalar is a coefficient or a bound.
        each = [self.of(x) for x in given if x.is_floating_point()]
        deciding = [own for own in each if own.is_predicted] or each
        return bool(_KEEPING_SUMS.fullmatch(name)) and any(own.may_be_sum for own in deciding)

    def _joined(self, given: Sequence[Tensor]) -> Lineage:
        """Values from no tensor, such as random ones, are data."""
        weights = uses = columns = masks = order = 0
        pieces = 0 if given else self._bit(object())
        for x in given:
            own = self.of(x)
            weights, columns = weights | own.weights, columns | own.columns
            uses |= self._bit(object()) if isinstance(x, nn.Parameter) else own.uses
            pieces, masks = pieces | own.pieces, masks | own.masks
            order = max(order, own.order)
        return Lineage(weights, uses, columns, pieces, masks, order)

    def _selected(self, whole: Lineage, args: Sequence[Any], part: Tensor) -> Lineage:
        """Some of a prediction's columns are a head. Any other part of the data is a piece."""
        x, index = args[0], args[1] if len(args) > 1 else None
        if not whole.pieces or x.layout is not torch.strided or x.is_nested:
            return whole
        if part.numel() == x.numel():
            return whole
        is_view = compat.base_of(part) is not None
        place = part.storage_offset() - x.storage_offset() if is_view else object()
        keeps_rows = part.shape[:1] == x.shape[:1] and part.stride()[:1] == x.stride()[:1]
        if keeps_rows and whole.weights:
            return whole._replace(columns=whole.columns | self._bit(place))
        if isinstance(index, tuple) and isinstance(index[0], Tensor) and type(index[-1]) is int:
            whole = whole._replace(columns=whole.columns | self._bit(index[-1]))
        return whole._replace(pieces=whole.pieces | self._bit((whole.pieces, place)))

    def _bit(self, key: Hashable) -> int:
        return 1 << self._bits.setdefault(key, len(self._bits))


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    each = (value if isinstance(value, (list, tuple)) else (value,) for value in values)
    return [x for x in itertools.chain.from_iterable(each) if isinstance(x, Tensor)]


def _number_in(others: Sequence[Any]) -> int | None:
    """An element of a tensor goes by its place, since on a card its value must be waited for."""
    match others:
        case [Integral() as number]:
            return int(number)
        case [Tensor(ndim=0) as element]:
            return int(element.storage_offset())
    return None


def _call_site() -> int:
    """Name the calls that lead from the trainer's scoring to here."""
    calls = []
    frame = inspect.currentframe()
    while frame and not (module := frame.f_globals.get("__name__") or "").startswith(
        "trainbridge.scoring"
    ):
        if not module.startswith("trainbridge."):
            calls.append(_position(frame))
        frame = frame.f_back
    return hash(tuple(calls))


def _position(frame: FrameType) -> Hashable:
    """Not the code itself, which cannot be hashed if Dynamo has made it."""
    code, offset = frame.f_code, frame.f_lasti
    if not hasattr(code, "co_positions"):
        return code.co_filename, frame.f_lineno, offset
    # From Python 3.11, a call moves to another instruction once it has run often.
    return code.co_filename, next(itertools.islice(code.co_positions(), offset // 2, None))
