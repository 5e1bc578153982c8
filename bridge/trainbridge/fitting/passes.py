"""One pass over a user's data set."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from trainbridge.batch import Batch
from trainbridge.errors import DataError
from trainbridge.totals import Totals, add_up, values

Dataset = Iterable[Any]


def batches_of(dataset: Dataset, role: str) -> Iterator[Batch]:
    empty = True
    for item in dataset:
        if not isinstance(item, Sequence) or len(item) != 2:
            found = f"{len(item)} items" if isinstance(item, Sequence) else type(item).__name__
            raise DataError(
                f"The {role} data gave {found} where an (x, y) pair was expected. Pass an "
                "ArrayDataset, a DataLoader or a list of pairs; several inputs go in x as a tuple."
            )
        empty = False
        yield Batch.of(*item)
    if empty:
        raise DataError(f"The {role} data gave no batch. Pass data with at least one row.")


def run_pass(dataset: Dataset, role: str, action: Callable[[Batch], Totals]) -> dict[str, float]:
    """Apply ``action`` to each batch, and return the loss and the metrics over all of them."""
    check_dataset(dataset, role, passes=1)
    return values(add_up(map(action, batches_of(dataset, role))))


def check_dataset(dataset: object, role: str, passes: int) -> None:
    # An array iterates too, and (x, y) would be taken for two batches.
    arrays = dataset if isinstance(dataset, tuple) else (dataset,)
    if not isinstance(dataset, Iterable) or any(hasattr(item, "shape") for item in arrays):
        raise DataError(
            f"The {role} data is a {type(dataset).__name__}, not an iterable of (x, y) batches. "
            "Wrap arrays in ArrayDataset(x, y, batch_size=...)."
        )
    if passes > 1 and isinstance(dataset, Iterator):
        raise DataError(
            f"The {role} data is a one-shot iterator, so it would be empty after the first of "
            f"{passes} epochs. Pass a list, an ArrayDataset or a DataLoader."
        )
