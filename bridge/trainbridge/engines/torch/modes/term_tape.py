"""Following how a scalar is made: of which sums and means, times and over what.

Autograd's graph holds much the same, but there is none in evaluation or for frozen weights.
"""

import inspect
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainbridge.engines.common.read_counts import ReadCounts
from trainbridge.engines.common.terms import (
    MOST_TERMS,
    are_made_of,
    combined,
    epsilon_in,
    negated,
    with_factor,
)
from trainbridge.engines.contract.scores import SeenLoss
from trainbridge.engines.contract.terms import PRODUCT, Factor, Term
from trainbridge.engines.torch import compat
from trainbridge.engines.torch.modes import lineage
from trainbridge.engines.torch.modes.clamped_counts import ClampedCounts

_MOST_STACKED = 4096
_OPERATIONS = {
    "add": "add add_ __add__ __radd__ __iadd__",
    "sub": "sub sub_ subtract __sub__ __isub__",
    "rsub": "rsub __rsub__",
    "neg": "neg negative __neg__",
    "mul": "mul mul_ multiply __mul__ __rmul__ __imul__",
    "div": "div div_ divide true_divide __truediv__ __itruediv__ __div__ __idiv__",
    "sum": "sum nansum count_nonzero",
    "mean": "mean nanmean",
    "stack": "stack",
    "norm": "norm",
    "product": "dot vdot inner matmul __matmul__ tensordot einsum",
    "clamp": "clamp clamp_ clamp_min clamp_min_ clip clip_ max maximum",
    "compare": "__lt__ __gt__ __eq__ lt gt eq",  # As by ``max(count, 1)``.
    "read": "item __int__ __float__ __bool__",
    "list": "tolist numpy",
    "length": "__len__ size",
    "numel": "numel nelement",
    "same": "to float double type type_as clone contiguous squeeze view reshape flatten nan_to_num",
}
_KINDS: dict[Any, str] = {
    getattr(owner, name): kind
    for kind, names in _OPERATIONS.items()
    for name in names.split()
    for owner in (torch, Tensor)
    if callable(getattr(owner, name, None))
} | {
    function: "loss"
    for name, function in vars(functional).items()
    if not name.startswith("_") and (name.endswith(("_loss", "kl_div")) or "cross_entropy" in name)
}
_KINDS[inspect.getattr_static(Tensor, "shape").__get__] = "length"


@dataclass(frozen=True)
class _Stacked:
    """The note of a vector of scalars, which may yet be added up."""

    terms: list[Term]


class TermTape(compat.FunctionMode):
    def __init__(self, is_compiled: bool = False, keeps_losses: bool = False) -> None:
        super().__init__()
        self.seen_losses: list[SeenLoss] = []
        self._keeps_losses, self._follows_arrays = keeps_losses, not is_compiled
        # By id: a scalar's terms, or what an array has been divided by.
        self._notes: dict[int, tuple[weakref.ref[Tensor], int, Any]] = {}
        self._clamps, self._reads = ClampedCounts(), ReadCounts(_number)
        self._divisors: list[Tensor] = []  # Kept, so that their ids stay theirs.
        self._tested: list[Tensor] = []  # On another batch, Python may put a number in their place.
        # A compiled graph then breaks at the loss, and nowhere before it.
        self._run = torch.compiler.disable(TermTape._record) if is_compiled else TermTape._record

    def terms_of(self, x: Any) -> Sequence[Term]:
        terms = (self._noted(x) if isinstance(x, Tensor) else None) or [Term(x)]
        if not lineage.is_followed():
            return terms
        return [term._replace(lineage=lineage.lineage_of(term.core)) for term in terms]

    def factors_of(self, x: Any) -> tuple[Factor, ...]:
        note = self._noted(x) if isinstance(x, Tensor) else None
        return note if isinstance(note, tuple) else ()

    def set_factors(self, x: Tensor, factors: Sequence[Factor]) -> None:
        self._with_note(x, tuple(factors))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kind = _KINDS.get(func)
        if kind is not None and args and self._is_followed(kind, args, kwargs):
            return self._run(self, kind, func, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)

    def _is_followed(self, kind: str, args: Sequence[Any], kwargs: Any) -> bool:
        x = args[0]
        if kind == "norm":  # Only the first adds up.
            return self._follows_arrays and (args[1:2] or [(kwargs or {}).get("p")])[0] == 1
        if kind == "product":
            return self._follows_arrays and (isinstance(x, str) or x.ndim == 1 or len(args) > 2)
        if kind == "stack":
            return 0 < len(x) <= _MOST_STACKED and x[0].ndim == 0
        if not isinstance(x, Tensor):
            return False
        if kind in ("length", "numel", "list"):
            if self._follows_arrays:
                self._follow_look(kind, x)
            return False
        if kind == "loss" or x.ndim == 0:
            return True
        if kind in ("read", "compare", "clamp"):
            return False
        if not self._follows_arrays:
            return kind in ("mean", "sum") and not (args[1:] or (kwargs and "dim" in kwargs))
        if kind in ("mean", "sum", "div") or id(x) in self._notes:
            return True
        return (
            kind == "mul"
            and len(args) > 1
            and (type(args[1]) is float or id(args[1]) in self._notes)
        )

    def _record(self, kind: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        x, other = args[0], args[1] if len(args) > 1 else None
        note: Any = None
        if kind in ("read", "compare"):
            result = func(*args, **kwargs)
            self._follow_read(func, kind, x, other, result)
            return result
        if kind == "stack":
            note = _Stacked([term for each in x for term in self._kept_terms(each)])
        elif kind in ("product", "norm"):
            result = func(*args, **kwargs)
            return self._with_note(result, None if result.ndim else [Term(_copy(result), PRODUCT)])
        elif kind == "loss":
            result = func(*args, **kwargs)
            return self._with_note(result, self._of_loss(func.__name__, result, args, kwargs))
        elif x.ndim == 0:  # Worked out first, since the operation may be in place.
            note = self._of_scalar(kind, x, other, kwargs)
        earlier = self._noted(x) if kind != "stack" and x.ndim else None
        theirs = self._noted(other) if isinstance(other, Tensor) and other.ndim else None
        is_count = kind == "clamp" and self._is_made_of(x, "sum")
        count = self._clamps.unclamped(kind, func, args, kwargs, is_count)
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or kind == "stack":
            return self._with_note(result, note)
        self._clamps.note_clamp(result, count)
        if x.ndim == 0:
            is_long = kind in ("add", "sub", "rsub") and note and len(note) > MOST_TERMS
            if is_long and not lineage.is_followed():
                note = [Term(_copy(result))]
            return self._with_note(result, note if result.ndim == 0 else None)
        if isinstance(earlier, _Stacked):
            return self._with_note(result, _of_stack(func, kind, x, earlier, result))
        if kind in ("add", "sub"):
            is_alike = isinstance(theirs, tuple) and _are_alike(earlier or (), theirs)
            return self._with_note(result, earlier if is_alike else None)
        factors = self._factors_after(func, kind, x, other, result, kwargs)
        if factors is None:
            return result
        factors = (
            *(earlier or ()),
            *(theirs if kind == "mul" and type(theirs) is tuple else ()),
            *factors,
        )
        note = factors if result.ndim else [Term(_copy(result), kind, x.numel(), factors, len(x))]
        return self._with_note(result, note)

    def _follow_look(self, kind: str, x: Tensor) -> None:
        if kind != "list":
            # An empty vector of reals is only a placeholder, as in a cache that is yet to fill.
            is_nothing = not x.numel() and (x.ndim > 1 or not x.is_floating_point())
            self._reads.follow_size(x.shape[:1] if kind == "length" else [x.numel()], is_nothing)
        elif not (x.is_floating_point() or x.is_complex()):
            self._reads.follow_marks(x)

    def _follow_read(self, func: Any, kind: str, x: Tensor, other: Any, result: Any) -> None:
        is_count = self._is_made_of(x, "sum")
        if is_count and (kind == "compare" or isinstance(result, bool)):
            self._tested.append(x)
        if kind == "read":
            self._reads.follow_read(x, result if is_count else self._clamps.before_clamp(x), result)
        elif is_count:
            self._reads.follow_comparison(func.__name__, x, other, result)

    def _factors_after(
        self, func: Any, kind: str, x: Tensor, other: Any, result: Tensor, kwargs: Any
    ) -> tuple[Factor, ...] | None:
        """Return what an operation on an array adds to its factors, or None if it is not linear."""
        if kind == "mean" and result.numel():
            return (Factor(_count_in(func, x, result), True, True, True),)
        if kind == "div" and _is_scalar(other) and not (kwargs or _needs_gradient(other)):
            return (Factor(_kept(other), True, True, False, isinstance(other, Tensor)),)
        if kind == "mul" and type(other) is float:
            return (Factor(other, False, True),)
        return () if kind in ("sum", "same", "neg", "mul") else None

    def _with_note(self, result: Any, note: Any) -> Any:
        if note and isinstance(result, Tensor) and not result.is_inference():
            self._notes[id(result)] = weakref.ref(result), compat.version(result), note
        return result

    def _noted(self, x: Tensor) -> Any:
        reference, version, note = self._notes.get(id(x), (None, 0, None))
        return note if reference and reference() is x and compat.version(x) == version else None

    def _of_scalar(self, kind: str, x: Tensor, other: Any, kwargs: Any) -> Sequence[Term] | None:
        if kind in ("same", "sum", "mean"):
            return self._noted(x)  # type: ignore[no-any-return]
        if kind == "neg":
            return negated(self._kept_terms(x))
        if kind == "clamp" or kwargs or not _is_scalar(other):
            return None
        if kind in ("mul", "div"):
            if kind == "mul" and _rank(other, self._noted) > _rank(x, self._noted):
                x, other = other, x
            if _needs_gradient(other) and not self._is_coefficient(other, x, kind == "div"):
                return None
            factor = self._factor_of(x, other, kind == "div")
            return with_factor(self._kept_terms(x), factor)
        return combined(kind, self._kept_terms(x), self._kept_terms(other))

    def _is_coefficient(self, learnt: Tensor, x: Tensor, divides: bool) -> bool:
        """It is no term itself, and cannot be what makes a mean of a sum."""
        if any(term.origin not in ("", "number") for term in self._noted(learnt) or ()):
            return False
        return not divides or all(
            any(f.divides and f.is_exact for f in term.factors) for term in self._kept_terms(x)
        )

    def _factor_of(self, x: Tensor, other: Any, divides: bool) -> Factor:
        is_tensor = isinstance(other, Tensor)
        factor = Factor(_kept(other), divides, False, self._is_made_of(other, "sum"), is_tensor)
        if _needs_gradient(other):
            return factor._replace(has_gradient=True)
        if not is_tensor:
            terms = self._noted(x) if divides or other == 1 else None
            return self._reads.described(factor, x, terms) if terms else factor
        if not divides:
            return factor
        if not (other.is_inference() or any(other is each for each in self._tested)):
            self._divisors.append(other)
            factor = factor._replace(source=(id(other), compat.version(other)))
        if self._is_made_of(other, "mean"):
            return factor._replace(is_exact=True, is_ratio=True)
        if factor.is_exact:
            return factor._replace(epsilon=epsilon_in(self._noted(other)))
        return self._clamps.described(factor, other, x)

    def _kept_terms(self, x: Any) -> Sequence[Term]:
        if not isinstance(x, Tensor):
            return [Term(float(x), "number")] if x else []
        return self._noted(x) or [Term(_copy(x))]

    def _is_made_of(self, x: Any, reduction: str) -> bool:
        return are_made_of((self._noted(x) if isinstance(x, Tensor) else None) or (), reduction)

    def _of_loss(self, name: str, result: Any, args: Sequence[Any], named: Any) -> list[Term]:
        if self._keeps_losses and len(args) > 1:
            self.seen_losses.append(SeenLoss(name, args[0], args[1], named.get("ignore_index")))
        reduction = named.get("reduction", "mean")
        if not isinstance(result, Tensor) or result.ndim or len(args) < 2 or reduction == "none":
            return []
        if reduction == "sum":
            return [Term(_copy(result), name, args[0].numel(), (), math.prod(args[0].shape[:1]))]
        count = Factor(_count_of(name, args[0], args[1], named), True, True, True)
        return [Term(_copy(result), name, args[0].numel(), (count,))]


def _of_stack(func: Any, kind: str, x: Tensor, stacked: _Stacked, result: Tensor) -> Any:
    if kind not in ("sum", "mean") or result.ndim or func.__name__.startswith("nan"):
        return None
    factors = (Factor(float(x.numel()), True, False, True),) if kind == "mean" else ()
    return [term._replace(factors=(*term.factors, *factors)) for term in stacked.terms]


def _count_in(func: Any, x: Tensor, result: Tensor) -> Tensor | float:
    is_partial = func.__name__ == "nanmean"
    return _kept((~x.isnan()).sum() / result.numel()) if is_partial else x.numel() // result.numel()


def _are_alike(ours: Sequence[Factor], theirs: Sequence[Factor]) -> bool:
    return all(isinstance(each.value, Real) for each in (*ours, *theirs)) and ours == theirs


def _count_of(name: str, prediction: Tensor, target: Tensor, named: Any) -> Tensor | float:
    """Return what one of PyTorch's losses divides by for its mean, or a multiple of that."""
    if name == "ctc_loss":
        return prediction.shape[1] if prediction.ndim > 2 else 1
    if name not in ("cross_entropy", "nll_loss") or target.is_floating_point():
        return math.prod(max(prediction.shape, target.shape, key=math.prod))
    counted, weight = target != named.get("ignore_index", -100), named.get("weight")
    if weight is None:
        return _kept(counted.sum())
    return _kept((weight.to(target.device)[target * counted] * counted).sum())


def _rank(x: Any, noted: Callable[[Tensor], Any]) -> tuple[bool, bool, bool]:
    """Of a product's two sides, the higher is the term and the other its coefficient."""
    terms = noted(x) if isinstance(x, Tensor) and x.is_floating_point() else None
    is_predicted = bool((made_of := lineage.lineage_of(x)) and made_of.is_predicted)
    return bool(terms and any(term.origin for term in terms)), _needs_gradient(x), is_predicted


def _is_scalar(x: Any) -> bool:
    return isinstance(x, Real) or (isinstance(x, Tensor) and x.ndim == 0 and not x.is_complex())


def _needs_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _copy(x: Tensor) -> Tensor:
    """Models add to their losses in place. Sixteen bits are too few for a sum."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x.clone()


def _number(x: Any) -> float:
    return float(x.detach() if isinstance(x, Tensor) else x)


def _kept(x: Any) -> Tensor | float:
    """A number where reading one costs no wait."""
    if not isinstance(x, Tensor):
        return float(x)
    return float(x) if x.is_cpu and not (x.requires_grad or compat.is_wrapped(x)) else _copy(x)
