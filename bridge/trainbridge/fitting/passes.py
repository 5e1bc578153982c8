"""One pass over a user's data set."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from trainbridge.errors import DataError, TrainBridgeError
from trainbridge.ranks.world import World
from trainbridge.values.batch import Batch
from trainbridge.values.data import ArrayDataset, batches_in
from trainbridge.values.reading import is_an_object, read_batch
from trainbridge.values.totals import BY_ROWS, SUMMED, Totals, add_up, values

Dataset = Iterable[Any]
Reader = Callable[[Any, Any], Batch]  # Of x and y.


def batches_of(
    dataset: Dataset,
    role: str,
    own: Callable[[int], slice],
    random: np.random.Generator | None = None,
    read: Reader = read_batch,
) -> Iterator[Batch | None]:
    """Our data sets are shared out among the ranks. Any other is taken for this rank's own."""
    if isinstance(dataset, ArrayDataset):
        return batches_in(dataset, random, own)
    return _read(iter(dataset), role, read)  # Begun now, so that a loader draws its seeds now.


def _read(items: Iterator[Any], role: str, read: Reader) -> Iterator[Batch]:
    for item in items:
        if isinstance(item, Mapping) or is_an_object(item):  # With any labels inside it.
            item = item, None
        if not isinstance(item, Sequence) or len(item) != 2:
            found = f"{len(item)} items" if isinstance(item, Sequence) else type(item).__name__
            raise DataError(
                f"The {role} data gave {found} where an (x, y) pair was expected, or a dict. Pass "
                "an ArrayDataset, a DataLoader or a list of pairs; several inputs go in x as a "
                "tuple."
            )
        yield read(*item)


def run_pass(
    dataset: Dataset,
    role: str,
    world: World,
    evaluate: Callable[[Batch | None], Totals],
    read: Reader,
    through: Callable[[Iterator[Batch | None]], Iterator[Batch | None]] = iter,
) -> dict[str, float]:
    """Return the loss and the metrics over all the batches of all the ranks."""
    totals: Totals = {}
    with world.announcing():
        check_dataset(dataset, role, is_read_again=False)
        own = partial(world.own_rows, least_rows=1)
        batches = through(batches_of(dataset, role, own, read=read))
        while more := evaluate(next(batches, None)):
            _require_no_sum_beside_a_mean(totals, more)
            totals = add_up([totals, more])
    require_batches(bool(totals), role)
    return values(totals)


def require_batches(any_came: bool, role: str) -> None:
    if not any_came:
        raise DataError(f"The {role} data gave no batch. Pass data with at least one row.")


def check_dataset(dataset: object, role: str, is_read_again: bool) -> None:
    # An array iterates too, and (x, y) would be taken for two batches.
    arrays = dataset if isinstance(dataset, tuple) else (dataset,)
    if not isinstance(dataset, Iterable) or any(hasattr(item, "shape") for item in arrays):
        raise DataError(
            f"The {role} data is a {type(dataset).__name__}, not an iterable of (x, y) batches. "
            "Wrap arrays in ArrayDataset(x, y, batch_size=...)."
        )
    if is_read_again and isinstance(dataset, Iterator):
        raise DataError(
            f"The {role} data is a one-shot iterator, so it would be empty after the first "
            "of several passes. Pass a list, an ArrayDataset or a DataLoader."
        )


def _require_no_sum_beside_a_mean(*parts: Totals) -> None:
    """What seemed a sum may have been a mean over a raised count. Zeros are padding to either."""
    losses = (part["loss"] for part in parts if "loss" in part)
    ways = {x.batches.way for x in losses if x.batches and x.sum and x.weight != 0}
    if SUMMED in ways and ways - {SUMMED, BY_ROWS}:
        raise TrainBridgeError(
            "The loss was a sum on some batches and a mean on others, so they cannot be combined. "
            "Have a loss function return (sum, count) for a mean, or (sum, None) for a sum."
        )
