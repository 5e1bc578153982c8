"""The gradient check's decision, made on a card so that the card need not wait for the host."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainbridge.engines.contract.scores import Score
from trainbridge.engines.contract.step import Decision, Rule
from trainbridge.engines.torch.device.streams import DeviceStreams
from trainbridge.values.totals import Total

_SQUARES, _LOSS, _WEIGHT, _PLAIN_SUMS, _SUMMED = range(5)


def evidence(norm: Tensor, losses: Sequence[Score], streams: DeviceStreams) -> Tensor:
    """Return five doubles that add up over the replicas."""
    parts: list[tuple[int, Any]] = [
        pair for loss in losses for pair in zip((_LOSS, _WEIGHT), loss, strict=True)
    ]
    sums = [(_SUMMED, loss.sum) for loss in losses if loss.weight is None]
    parts, known = parts + sums, [0.0, 0.0, 0.0, float(len(sums)), 0.0]
    for place, part in parts:
        known[place] += 0.0 if part is None or _is_on_card(part) else float(part)
    numbers = streams.upload(torch.tensor(known, dtype=torch.float64))
    numbers[_SQUARES].addcmul_(norm, norm)
    for place, part in parts:
        if _is_on_card(part):
            numbers[place].add_(part.reshape(()).to(streams.device))
    return numbers


def decide(
    numbers: Tensor, rule: Rule, streams: DeviceStreams, loss_scale: Tensor | None
) -> Decision:
    """``numbers`` are the whole step's. ``loss_scale`` is left as the next passes need it."""
    squares, loss, weight, plain_sums, summed = numbers
    is_sum = torch.where(weight != 0, summed, plain_sums) != 0  # As totals add up.
    # A step of no weight gets a norm that is not finite, and so is blocked too.
    scale = weight.masked_fill(is_sum, 1).reciprocal_().mul_(rule.unit)
    norm = squares.sqrt().mul_(scale).abs_()
    is_finite = norm < torch.inf
    is_good = is_finite if rule.allows_zeros else is_finite & (norm > 0)
    if loss_scale is not None and rule.loss_scales is not None:
        now, after_good, after_overflow = rule.loss_scales
        moved = loss_scale.fill_(after_overflow).masked_fill_(is_finite, after_good)
        moved.masked_fill_(~(loss.isfinite() & scale.isfinite()), now)
    if rule.clip_norm is not None:
        scale = scale * (rule.clip_norm / norm).clamp_(max=1)
    assert streams.download is not None
    arriving = streams.download([numbers])

    def grounds() -> tuple[float, Total]:
        squares, loss, weight, plain_sums, summed = arriving()[0].tolist()
        return squares**0.5, Total(loss, None if (summed if weight else plain_sums) else weight)

    return Decision(scale, ~is_good, grounds)


def _is_on_card(part: object) -> bool:
    return isinstance(part, Tensor) and not part.is_cpu
