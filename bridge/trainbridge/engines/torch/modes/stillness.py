"""Holding PyTorch's random draws still, and saving a tensor just before it is written."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trainbridge.engines.torch import compat
from trainbridge.engines.torch.modes.gates import Norms
from trainbridge.engines.torch.modes.memory import memory_of
from trainbridge.engines.torch.modes.route import Route

_ROW_QUANTILES = 0.05, 0.9, 0.4, 0.1  # One value for all the rows would hide a mean of the draws.
_MOST_DRAWS = 20_000
_TURNED_OFF = {"dropout_p": 0.0, "dropout": 0.0}
_STATISTICS = "running_mean", "running_var"  # BatchNorm's kernels write them, and do not say so.


class Stillness(compat.DispatchMode):
    """Each row gets the same numbers in a shard as in the whole sample, which must run first."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.drew = self.used_default_generator = self.has_read = self._is_live = False
        self.norms, self.largest = Norms(), 1
        self.meddle: Callable[[], None] | None = None
        self._held: set[int] = set()
        self._saved: dict[int, tuple[Any, Any]] = {}
        self._exposed: dict[int, tuple[Any, Any]] = {}  # To NumPy, whose writes nobody sees.
        self._generators: dict[Any, Tensor] = {}
        self._lengths: set[int] = set()  # Of the whole sample's draws that may be for its rows.
        self.hold(tensors)

    def hold(self, tensors: Iterable[Tensor]) -> None:
        self._held = set(map(memory_of, tensors)) - {0}

    def begin(self, rows: range, of: int, coin: float, is_live: bool) -> None:
        self._is_live, self.has_read = is_live, False
        self.route = Route()
        self._rows, self._of, self._coin, self._draws = rows, of, coin, 0
        self.norms, self.largest = Norms(), 1
        if len(rows) == of:
            self._lengths.clear()

    def expose(self, x: Tensor) -> None:
        if (at := memory_of(x)) in self._held and at not in self._saved | self._exposed:
            self._exposed[at] = x.untyped_storage(), x.untyped_storage().clone()

    def find_unseen_writes(self) -> None:
        for at, pair in self._exposed.items():
            now, before = (torch.empty(0, dtype=torch.uint8).set_(each) for each in pair)
            if at in self._saved or not torch.equal(now, before):
                self._saved[at] = pair

    def was_written(self, x: Tensor) -> bool:
        return memory_of(x) in self._saved

    @property
    def wrote(self) -> bool:
        return bool(self._saved)

    def restore(self) -> None:
        self.find_unseen_writes()
        self._exposed.clear()
        for storage, before in self._saved.values():
            if storage.nbytes() != before.nbytes():  # An observer sizes its buffers on first use.
                storage.resize_(before.nbytes())
            storage.copy_(before)
        for generator, state in self._generators.items():
            generator.set_state(state)
        self._saved.clear()

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if self.meddle:
            self.meddle()
        result = self._run(op, args, kwargs)
        if not compat.is_in_backward():
            self.norms.note(op, result)
            self.has_read |= _shows_values(op)
            self.route.note(op, args)
            if type(result) is Tensor and not op.is_view:
                self.largest = max(self.largest, result.numel())
        return result

    def _run(self, op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        name, arguments, written, is_seeded = _facts_of(op)
        if not (written or is_seeded):
            with compat.without_function_modes():  # In backward they would see it a second time.
                return op(*args, **kwargs) if kwargs else op(*args)
        given = dict(zip(arguments, args, strict=False)) | (kwargs or {})
        if given.get("training") is False or name.endswith("no_training"):
            written = [each for each in written if each not in _STATISTICS]
        for x in compat.tree_leaves([given.get(each) for each in written]):
            if isinstance(x, Tensor) and (at := memory_of(x)) in self._held:
                storage = x.untyped_storage()
                self._saved[at] = self._saved.get(at) or (storage, storage.clone())
        if not is_seeded:
            return op(*args, **(kwargs or {}))
        return self._draw(op, name, given, arguments[: len(args)])

    def _draw(self, op: Any, name: str, given: dict[str, Any], positional: Sequence[str]) -> Any:
        rates = [given[each] for each in _TURNED_OFF if each in given]
        is_draw = any(rates) or not ("attention" in name or "rnn" in name or "lstm" in name)
        if (generator := given.get("generator")) is not None:
            self._generators.setdefault(generator, generator.get_state())
        if self._is_live:
            arguments = [given.pop(each) for each in positional]
            return op(*arguments, **given)
        self.used_default_generator |= is_draw and generator is None
        given |= {each: off for each, off in _TURNED_OFF.items() if each in given}
        if name == "native_dropout":
            return given["input"].clone(), torch.ones_like(given["input"], dtype=torch.bool)
        if name.startswith("rrelu") and "training" in given:
            given["noise"].fill_(0).add_(torch.where(given["self"] > 0, 1.0, given["lower"]))
            return (Tensor.mul_ if name[-1] == "_" else Tensor.mul)(given["self"], given["noise"])
        named = {key: value for key, value in given.items() if key not in positional}
        drawn = op(*(given[each] for each in positional), **named)
        if name == "bernoulli_" and not isinstance(given.get("p"), Tensor):
            if given.get("p", 0.5) >= 0.5:
                return drawn.fill_(1)  # Dropout keeps everything.
            self._count()
            return drawn.fill_(self._coin < 0.5)  # Or it may mark what is dropped.
        if is_draw and not rates and type(drawn) is Tensor:  # Not a lazy layer's weight.
            self._count()
            plain_name = name.rstrip("_").removesuffix("_like")
            if (value := _fixed(plain_name, drawn, given, self._quantiles(drawn))) is not None:
                drawn.copy_(value)
        return drawn

    def _count(self) -> None:
        self.drew, self._draws = True, self._draws + 1
        if self._draws > _MOST_DRAWS:
            raise ValueError("the model draws random numbers until it likes them")

    def _quantiles(self, drawn: Tensor) -> Tensor:
        length, rows = len(drawn) if drawn.ndim else 0, self._rows
        if len(rows) == self._of and length and length % self._of == 0:
            self._lengths.add(length)
        elif length % len(rows) or length // len(rows) * self._of not in self._lengths:
            rows = range(self._of if length in self._lengths else 0)
        if not rows:
            return torch.tensor(self._coin, device=drawn.device)
        each = [self._coin if row == self._of - 1 else _ROW_QUANTILES[row % 4] for row in rows]
        by_row = torch.tensor(each, device=drawn.device).repeat_interleave(length // len(rows))
        return by_row.view(-1, *[1] * (drawn.ndim - 1))


@cache
def _shows_values(op: Any) -> bool:
    """By its result, or by that one's shape."""
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags})


@cache
def _facts_of(op: Any) -> tuple[str, list[str], list[str], bool]:
    name, arguments = compat.schema_of(op)
    written = [
        each.name
        for each in arguments
        if (each.alias_info and each.alias_info.is_write)
        or (each.name in _STATISTICS and "backward" not in name)
    ]
    is_seeded = torch.Tag.nondeterministic_seeded in op.tags and "backward" not in name
    return name, [each.name for each in arguments], written, is_seeded


def _fixed(name: str, drawn: Tensor, given: dict[str, Any], u: Tensor) -> Any:
    """Return what a draw gives if every uniform number behind it is ``u``, where that is known."""
    if name in ("rand", "uniform"):
        return given.get("from", 0) + u * (given.get("to", 1) - given.get("from", 0))
    if name in ("randn", "normal"):
        return given.get("mean", 0) + given.get("std", 1) * torch.special.ndtri(u)
    if name in ("randint", "random") and (high := given.get("high", given.get("to"))) is not None:
        low = given.get("low", given.get("from", 0))
        return (low + u.double() * (high - low)).floor()
    if name == "exponential":
        return -torch.log1p(-u) / given.get("lambd", 1)
    if name == "bernoulli":
        return u < given.get("p", given["self"])
    if name == "multinomial" and (given["num_samples"] == 1 or given.get("replacement")):
        below = given["self"].cumsum(-1)
        chosen = (below[..., None, :] < (u * below[..., -1:])[..., None]).sum(-1)
        return chosen.expand_as(drawn)
    if name in ("poisson", "_standard_gamma"):
        return (given["self"] * 2 * u).ceil() if name == "poisson" else given["self"] * 2 * u
    if name == "_sample_dirichlet":
        tilted = given["self"] * (u + torch.arange(drawn.shape[-1], device=drawn.device))
        return tilted / tilted.sum(-1, keepdim=True)
    if name == "randperm":  # Not the identity, which would hide a mix-up of the rows.
        return torch.arange(len(drawn), device=drawn.device).roll(1)
    return None
