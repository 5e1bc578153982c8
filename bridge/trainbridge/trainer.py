"""The trainer: split, run, join, reduce, check, update. It owns threads and policy, no tensors."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, TypeVar

import numpy as np

from trainbridge import engines
from trainbridge.batch import Batch
from trainbridge.devices import resolve, threads_per_device
from trainbridge.engines.contract import Group, Reading, Replica, Setup, Update
from trainbridge.engines.objective import Metrics, Objective
from trainbridge.errors import DataError, GradientError, TrainBridgeError
from trainbridge.fitting.display import Display
from trainbridge.fitting.listeners import Listener
from trainbridge.fitting.loop import Run
from trainbridge.fitting.passes import Dataset, run_pass
from trainbridge.gradient_check import GradientCheck
from trainbridge.optimizers import Adam, Optimizer
from trainbridge.settings import one_of, positive, whole_number
from trainbridge.storage import file, snapshot
from trainbridge.storage.atomic import replacing
from trainbridge.timings import Timings
from trainbridge.totals import StepResult, Totals, add_up, step_result
from trainbridge.trees import Array, Tree, map_leaves
from trainbridge.workers import Meeting, Workers

Result = TypeVar("Result")
PathLike = str | os.PathLike[str]


class Trainer:
    """Trains ``model`` on several devices, with the update that one device would make.

    Any thread may call any method: calls take turns, and share one pending step. After ``close``
    they raise ``TrainBridgeError``, and ``model`` holds the trained weights.

    Args:
        model: A ``torch.nn.Module`` or a Gluon block.
        loss: A name such as ``"cross_entropy"``, an engine's loss object, or a function of
            ``(prediction, label)`` that returns a mean over rows, one value per row, or
            ``(sum, weight)``.
        optimizer: ``SGD``, ``Adam`` (the default) or ``AdamW``, or a function from the parameters
            to one of the engine's own optimizers.
        devices: Names such as ``"cpu:1"`` or ``"gpu:0"``. The default is every visible GPU, else
            one CPU device.
        metrics: Names, or functions like a loss. A mapping gives them names of your own.
        seed: Fixes shuffling, dropout and any initialisation that the model has deferred.
        deterministic: Extends the seed to functional dropout and all other randomness in a
            PyTorch model, by having its CPU devices take turns.
        threads: Compute threads per device. By default the devices share the cores out.
        precision: ``"bf16"`` runs PyTorch's forward pass under autocast. Weights keep their type.
        clip_norm: Scale each step's gradients down, together, until their norm is at most this.
        reducer: ``"nccl"`` sums on every GPU. ``"copy"`` has each device sum and update a part, and
            gives even CPU devices weights of their own. ``"auto"`` takes the fastest that serves.
        strict_gradients: Raise for all-zero gradients on every step, not only at the start.
        skip_non_finite: Skip and count a step with non-finite gradients, instead of raising.
    """

    def __init__(
        self,
        model: Any,
        loss: str | Callable[..., Any],
        optimizer: Optimizer | Callable[[Any], Any] | None = None,
        devices: Sequence[Any] | str | None = None,
        metrics: Metrics = (),
        *,
        seed: int | None = None,
        deterministic: bool = False,
        threads: int | None = None,
        precision: Literal["fp32", "bf16"] = "fp32",
        clip_norm: float | None = None,
        reducer: Literal["auto", "copy", "nccl"] = "auto",
        strict_gradients: bool = False,
        skip_non_finite: bool = False,
    ) -> None:
        self._model = model
        self._engine = engine = engines.for_model(model)
        self._devices = resolve(devices, engine.visible_gpus)
        self._optimizer = _checked_optimizer(optimizer)
        entropy = None if seed is None else whole_number("seed", seed, least=0)
        shuffling, *replica_seeds = np.random.SeedSequence(entropy).spawn(1 + len(self._devices))
        self._shuffling = np.random.default_rng(shuffling)
        if threads is None:
            threads = threads_per_device(self._devices)
        setup = Setup(
            model=model,
            objective=Objective(engine, loss, metrics),
            optimizer=self._optimizer,
            devices=self._devices,
            seeds=[int(sequence.generate_state(1)[0] >> 1) for sequence in replica_seeds],
            seeded=seed is not None,
            deterministic=deterministic,
            threads=whole_number("threads", threads, least=1),
            precision=one_of("precision", precision, "fp32", "bf16"),
            reducer=one_of("reducer", reducer, "auto", "copy", "nccl"),
        )
        self._clip_norm = math.inf if clip_norm is None else positive("clip_norm", clip_norm)
        self._check = GradientCheck(strict_gradients, skip_non_finite)
        self._pending_rows = 0
        self._steps = 0
        self._skipped_steps = 0
        self._timings = Timings([0.0] * len(self._devices))
        self._turn = threading.RLock()
        self._group: Group = engine.group(setup)
        self._workers = Workers(self._devices)
        self._stop_workers = weakref.finalize(self, self._workers.close)
        try:
            self._on_each(lambda replica: replica.start())
            self._workers.run_on_first(self._group.open)
        except BaseException:
            self._stop_workers()
            raise

    @property
    def devices(self) -> list[str]:
        return [str(device) for device in self._devices]

    @property
    def steps(self) -> int:
        """How many updates have been made."""
        return self._steps

    @property
    def skipped_steps(self) -> int:
        """How many steps ``skip_non_finite`` has dropped."""
        return self._skipped_steps

    def timings(self, *, reset: bool = False) -> Timings:
        """Return where the time of the steps so far has gone. ``reset`` starts the count afresh."""
        with self._turn:
            counted = replace(self._timings, compute=list(self._timings.compute))
            if reset:
                self._timings = Timings([0.0] * len(self._devices))
            return counted

    def train_batch(self, x: object, y: object) -> None:
        """Run forward and backward on every device, and add the gradients to the pending step.

        Several calls before one ``step`` act as one large batch. If a device fails, the whole
        pending step is dropped and the trainer stays usable.
        """
        with self._calling():
            self._train_batch(Batch.of(x, y))

    trainBatch = train_batch  # noqa: N815  DJL's spelling

    def step(self) -> StepResult:
        """Reduce the pending gradients, check them, and update the weights."""
        with self._calling():
            rows = self._pending_rows
            totals, updated = self._step()
        return step_result(totals, rows, updated)

    def fit(
        self,
        train: Dataset,
        validation: Dataset | None = None,
        epochs: int = 1,
        *,
        listeners: Sequence[Listener] = (),
        progress: bool = True,
        checkpoint_dir: PathLike | None = None,
        checkpoint_every: int | None = None,
    ) -> list[dict[str, float]]:
        """Take one step per ``(x, y)`` batch. Return each epoch's ``train_loss`` and the like.

        With ``checkpoint_dir`` it saves after each epoch, every ``checkpoint_every`` steps, and on
        Ctrl-C or SIGTERM. Called again with that folder, it goes on from the last checkpoint.
        """
        self._require_open()
        if checkpoint_every is not None:
            whole_number("checkpoint_every", checkpoint_every, least=1)
            if checkpoint_dir is None:
                raise TrainBridgeError("checkpoint_every needs a checkpoint_dir. Name a folder.")
        hearing = [*([Display()] if progress else []), *listeners]
        run = Run(self, train, validation, whole_number("epochs", epochs, least=0), hearing)
        history = run.go(
            None if checkpoint_dir is None else _path(checkpoint_dir), checkpoint_every
        )
        with self._calling():
            self._workers.run_on_first(self._group.average_statistics)
        return history

    def evaluate(self, dataset: Dataset) -> dict[str, float]:
        """Return the loss and the metrics over all rows. A pending step is left as it is."""
        self._require_open()
        return run_pass(dataset, "evaluation", self._evaluate_batch)

    def predict(self, x: object) -> Tree:
        """Return the model's output as NumPy arrays, in row order."""
        return self._predict(Batch.of(x))

    def state_dict(self) -> dict[str, Array]:
        """Return host copies of the weights and the statistics, under the model's own names."""
        with self._calling():
            self._workers.run_on_first(self._group.average_statistics)
            return self._workers.run_on_first(self._group.state)

    def save(self, path: PathLike) -> None:
        """Write a checkpoint, without any pending step. A failure leaves an earlier file whole."""
        self._save(_path(path))

    def load(self, path: PathLike, *, weights_only: bool = False) -> None:
        """Read a checkpoint, or a plain safetensors file of weights, and drop any pending step.

        A file that is damaged or does not fit raises ``CheckpointError``, and changes nothing.
        """
        self._restore(file.read(_path(path)), _path(path), weights_only)

    def export(self, path: PathLike, x: object) -> None:
        """Write the model as ONNX, for any number of rows. ``x`` is an example of its input."""
        example = Batch.of(x).take(np.zeros(2, np.int64))
        with self._calling():
            self._prepare(example)
            self._workers.run_on_first(self._group.average_statistics)
            with replacing(_path(path)) as draft:
                self._engine.export(self._model, example.inputs, draft)

    def close(self) -> None:
        """Wait for a call in progress, drop any pending step, and stop the threads."""
        self._refuse_device_threads()
        with self._turn:
            if not self._stop_workers.alive:
                return
            try:
                self._drop_pending_step()
                self._workers.run_on_first(self._group.average_statistics)
                self._workers.run_on_first(self._group.close)
            finally:
                self._stop_workers()
                del self._group

    def __enter__(self) -> "Trainer":
        self._require_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _train_batch(self, batch: Batch) -> None:
        try:
            self._prepare(batch)
            if not self._pending_rows:
                self._group.begin_step()
            shards = batch.split(len(self._devices), self._group.least_training_rows)
            for index, seconds in enumerate(self._on_shards(_timed_shard, shards)):
                self._timings.compute[index] += seconds
            # Counted only after the join, so a pending row is one whose backward pass finished.
            self._pending_rows += batch.rows
        except BaseException:
            self._drop_pending_step()
            raise

    def _step(self) -> tuple[Totals, bool]:
        if not self._pending_rows:
            raise GradientError(
                "step() found no finished backward pass. Train on a batch first; "
                "a step or a failed batch leaves nothing pending."
            )
        try:
            number = self._steps + 1
            ours = self._optimizer if isinstance(self._optimizer, Optimizer) else None
            rate = ours._rate_at(number) if ours else 0.0
            meeting: Meeting[Reading] = Meeting(len(self._devices))
            finish = partial(self._reduce_check_update, meeting, number, rate)
            began = perf_counter()
            if self._group.reduces_together:
                self._workers.run_on_first(self._group.all_reduce)
            outcomes = self._workers.run([partial(finish, i) for i in range(len(self._devices))])
            totals, norm, reduced = outcomes[0]
            self._timings.steps += 1
            self._timings.reduce += reduced - began
            self._timings.update += perf_counter() - reduced
            updated = self._steps == number
            self._check.conclude(norm, totals["loss"].value)
        except BaseException:
            self._drop_pending_step()
            raise
        if not updated:
            self._skipped_steps += 1
            self._drop_pending_step()
        self._pending_rows = 0
        return totals, updated

    def _reduce_check_update(
        self, meeting: Meeting[Reading], number: int, rate: float, index: int
    ) -> tuple[Totals, float, float]:
        """One worker's part of a step. All see the same readings, so all reach one verdict."""
        replica = self._group.replicas[index]
        readings = meeting.exchange(index, replica.reduce)
        reduced = perf_counter()
        if readings is None:  # The worker that failed reports it.
            return {}, math.nan, reduced
        totals = add_up(reading.totals for reading in readings)
        scale = totals["loss"].scale
        norm = math.hypot(*(reading.magnitude for reading in readings)) * abs(scale)
        if self._check.permits_update(norm):
            clipping = self._clip_norm / norm if norm > self._clip_norm else 1.0
            replica.update(Update(number, rate, scale * clipping))
            # Noted on a worker, so that the count stays true if the caller is interrupted.
            if index == 0:
                self._steps = number
        return totals, norm, reduced

    def _drop_pending_step(self) -> None:
        self._pending_rows = 0
        self._on_each(lambda replica: replica.discard())

    def _train_and_step(self, batch: Batch, waited: float) -> tuple[Totals, bool]:
        with self._calling():
            self._timings.data += waited
            self._train_batch(batch)
            return self._step()

    def _save(self, path: Path, position: dict[str, Any] | None = None) -> None:
        with self._calling():
            arrays, record = self._workers.run_on_first(
                lambda: snapshot.capture(self._group, self._specs())
            )
            record |= {
                "steps": self._steps,
                "skipped_steps": self._skipped_steps,
                "seen_non_zero": self._check.seen_non_zero,
                "shuffling": self._shuffling.bit_generator.state,
                "position": position,
            }
        file.write(path, arrays, record)

    def _restore(self, contents: file.Contents, path: Path, weights_only: bool = False) -> None:
        with self._calling():
            specs = self._specs()
            apply = snapshot.restorer(self._group, contents, specs, path, weights_only)
            self._drop_pending_step()
            self._workers.run_on_first(apply)
            if (record := contents.record) and not weights_only:
                self._steps, self._skipped_steps = record["steps"], record["skipped_steps"]
                self._check.seen_non_zero = record["seen_non_zero"]
                self._shuffling.bit_generator.state = record["shuffling"]

    def _specs(self) -> snapshot.Specs:
        return self._group.weight_specs()

    def _evaluate_batch(self, batch: Batch) -> Totals:
        return add_up(self._infer(lambda replica, shard: replica.evaluate(shard), batch))

    def _predict(self, batch: Batch, least_rows: int = 1) -> Tree:
        outputs = self._infer(lambda replica, shard: replica.predict(shard), batch, least_rows)
        return map_leaves(_join_rows, *outputs)

    def _pending_totals(self) -> Totals:
        """Read the pending step's totals early, at the price of one more read-back."""
        with self._calling():
            return add_up(self._on_each(lambda replica: replica.pending_totals()))

    def _infer(
        self, action: Callable[[Replica, Batch], Result], batch: Batch, least_rows: int = 1
    ) -> list[Result]:
        with self._calling():
            self._prepare(batch)
            if self._group.statistics_differ():
                self._workers.run_on_first(self._group.average_statistics)
            return self._on_shards(action, batch.split(len(self._devices), least_rows))

    def _prepare(self, batch: Batch) -> None:
        if not self._group.is_ready():
            self._workers.run([partial(self._group.prepare, batch)], lambda _: batch.describe())

    def _on_each(self, action: Callable[[Replica], Result]) -> list[Result]:
        return self._workers.run([partial(action, replica) for replica in self._group.replicas])

    def _on_shards(
        self, action: Callable[[Replica, Batch], Result], shards: list[Batch]
    ) -> list[Result]:
        pairs = zip(self._group.replicas, shards, strict=False)
        tasks = [partial(action, replica, shard) for replica, shard in pairs]
        return self._workers.run(tasks, context=lambda index: shards[index].describe())

    @contextmanager
    def _calling(self) -> Iterator[None]:
        self._refuse_device_threads()
        with self._turn:
            self._require_open()
            yield

    def _require_open(self) -> None:
        if not self._stop_workers.alive:
            raise TrainBridgeError(
                "This trainer is closed. Its model holds the weights; make a new trainer from it."
            )

    def _refuse_device_threads(self) -> None:
        if self._workers.includes_this_thread():
            raise TrainBridgeError(
                "The trainer was called from inside its own model, loss or metric, and would "
                "wait for itself. Make the call between batches."
            )


def _checked_optimizer(optimizer: object) -> Optimizer | Callable[[Any], Any]:
    if optimizer is None:
        return Adam()
    if isinstance(optimizer, Optimizer) or (
        callable(optimizer)
        and not (isinstance(optimizer, type) and issubclass(optimizer, Optimizer))
    ):
        return optimizer
    raise TrainBridgeError(
        f"The optimizer is {optimizer!r}. Give SGD(lr), Adam() or AdamW(), or a function such "
        "as lambda params: torch.optim.RMSprop(params)."
    )


def _path(given: PathLike) -> Path:
    return Path(given).expanduser()


def _timed_shard(replica: Replica, shard: Batch) -> float:
    began = perf_counter()
    replica.forward_backward(shard)
    return perf_counter() - began


def _join_rows(*parts: Array) -> Array:
    if parts[0].ndim == 0 and len(parts) > 1:
        raise DataError(
            "The model returned a single value where predict needs one row per input row. "
            "Keep the first axis: use squeeze(-1), not squeeze()."
        )
    return np.concatenate(parts) if parts[0].ndim else parts[0].copy()
