"""The loop over epochs and batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from trainbridge.batch import Batch
from trainbridge.data import ArrayDataset
from trainbridge.errors import DataError
from trainbridge.settings import whole_number
from trainbridge.totals import Totals, add_up, values

Dataset = Iterable[Any]
BatchAction = Callable[[Batch], Totals]


def run_epochs(
    train: Dataset,
    validation: Dataset | None,
    epochs: int,
    *,
    train_on: Callable[[Batch, float], Totals],
    evaluate_on: BatchAction,
    random: np.random.Generator,
) -> list[dict[str, float]]:
    epochs = whole_number("epochs", epochs, least=0)
    # Found out now, and not after the first epoch has changed the weights.
    _check_dataset(train, "training", epochs)
    if validation is not None:
        _check_dataset(validation, "validation", epochs)
    history = []
    asked = 0.0

    def timed(batch: Batch) -> Totals:
        nonlocal asked
        totals = train_on(batch, perf_counter() - asked)
        asked = perf_counter()
        return totals

    for _ in range(epochs):
        asked = perf_counter()
        batches = train._batches(random) if isinstance(train, ArrayDataset) else train
        record = _prefixed("train_", run_pass(batches, "training", timed))
        if validation is not None:
            record |= _prefixed("validate_", run_pass(validation, "validation", evaluate_on))
        history.append(record)
    return history


def run_pass(dataset: Dataset, role: str, action: BatchAction) -> dict[str, float]:
    """Apply ``action`` to each batch, and return the loss and the metrics over all of them."""
    _check_dataset(dataset, role, passes=1)
    totals: Totals | None = None
    for item in dataset:
        if not isinstance(item, Sequence) or len(item) != 2:
            found = f"{len(item)} items" if isinstance(item, Sequence) else type(item).__name__
            raise DataError(
                f"The {role} data gave {found} where an (x, y) pair was expected. Pass an "
                "ArrayDataset, a DataLoader or a list of pairs; several inputs go in x as a tuple."
            )
        totals = add_up([totals or {}, action(Batch.of(*item))])
    if totals is None:
        raise DataError(f"The {role} data gave no batch. Pass data with at least one row.")
    return values(totals)


def _check_dataset(dataset: object, role: str, passes: int) -> None:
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


def _prefixed(prefix: str, record: dict[str, float]) -> dict[str, float]:
    return {prefix + name: value for name, value in record.items()}
