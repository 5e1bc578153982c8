"""The trainer as users see it. It checks their arguments, takes its turn, and calls a core."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from trainbridge import engines
from trainbridge.devices.names import resolve
from trainbridge.engines.contract.checkpoint import BESIDE_THE_MODEL
from trainbridge.engines.contract.step import Purpose
from trainbridge.errors import TrainBridgeError
from trainbridge.fitting.display import Display
from trainbridge.fitting.listeners import Listener
from trainbridge.fitting.loop import Run
from trainbridge.fitting.passes import Dataset, run_pass
from trainbridge.fitting.plan import ONE_UNLESS_BY_STEPS, Plan
from trainbridge.fitting.programs import Programs
from trainbridge.optimizers import Adam, Optimizer
from trainbridge.ranks.membership import place_on_machine
from trainbridge.scoring.objective import Metrics, Objective, unwrapped
from trainbridge.step.core import Core
from trainbridge.step.lockstep import LockstepCore
from trainbridge.step.options import Options
from trainbridge.step.prediction import predict
from trainbridge.step.records import StepRequest
from trainbridge.storage import checkpoints
from trainbridge.storage.atomic import replacing
from trainbridge.values.batch import Batch
from trainbridge.values.reading import read_rows
from trainbridge.values.settings import a_path, positive
from trainbridge.values.timings import Timings
from trainbridge.values.totals import StepResult, Totals
from trainbridge.values.trees import Array, Tree

PathLike = str | os.PathLike[str]


class Trainer:
    """Trains ``model`` on several devices, with the update that one device would make.

    Any thread may call any method: calls take turns, and share one pending step. After ``close``
    they raise ``TrainBridgeError``, and ``model`` holds the trained weights.

    Args:
        model: A ``torch.nn.Module`` or a Gluon block.
        loss: A name such as ``"cross_entropy"``, an engine's loss object, a function of
            ``(prediction, label)``, which sees the whole batch, or None for the model's own loss.
            The last two may give a dict of terms, which are added up and each reported.
        optimizer: ``SGD``, ``Adam`` (the default) or ``AdamW``, one of the engine's own
            optimizers, a list of PyTorch's, or a function from the parameters to any of those.
        devices: Names such as ``"cpu:1"`` or ``"gpu:0"``. The default is every visible GPU (in
            a job, this rank's), else one CPU device.
        metrics: Names, or functions like a loss. A mapping gives them names of your own.
        seed: Fixes shuffling, dropout and any initialisation that the model has deferred.
        deterministic: Has cuDNN use kernels that repeat, and PyTorch's CPU devices always take
            turns with the global generator.
        threads: Compute threads per device. By default the devices share the cores out.
        precision: ``"bf16"`` or ``"fp16"`` runs PyTorch's forward pass under autocast, the second
            with dynamic loss scaling. Weights keep their type.
        clip_norm: Scale each step's gradients down, together, until their norm is at most this.
        reducer: ``"nccl"`` sums on every GPU. ``"copy"`` has each device sum and update a part, and
            gives even CPU devices weights of their own. ``"auto"`` takes the fastest that serves.
        strict_gradients: Raise for all-zero gradients on every step, not only at the start.
        skip_non_finite: Skip and count a step with non-finite gradients, instead of raising.
        distributed: Whether to train with the other ranks, of a launcher or a process group.
        rank_timeout: The seconds after which a silent rank is an error.
        graphs: Replay passes as CUDA graphs. By default, those that are sure to replay exactly.
        compile: Run a PyTorch model through ``torch.compile``. For one device in each process.
        sync_batch_norm: False gives each device's BatchNorm the statistics of its own rows.
        split: ``"auto"`` splits a batch only where an audit shows that the result stays the same.
            ``"always"`` splits it in any case, as DDP does.
        scheduler: One of the engine's own or of timm's, for the engine's own optimizer, or a list.
            It moves with each update, and ``ReduceLROnPlateau`` with each of ``fit``'s results.
        validation_loss: What validation and ``evaluate`` use in place of ``loss``.
        shard_weights: Spread the weights over the ranks, by ``fully_shard`` on the model's repeated
            layers. A model that you have sharded yourself needs no option.
    """

    def __init__(
        self,
        model: Any,
        loss: str | Callable[..., Any] | None,
        optimizer: Optimizer | Callable[[Any], Any] | object | None = None,
        devices: Sequence[Any] | str | int | None = None,
        metrics: Metrics = (),
        *,
        seed: int | None = None,
        deterministic: bool = False,
        threads: int | None = None,
        precision: Literal["fp32", "bf16", "fp16"] = "fp32",
        clip_norm: float | None = None,
        reducer: Literal["auto", "copy", "nccl"] = "auto",
        strict_gradients: bool = False,
        skip_non_finite: bool = False,
        distributed: bool = True,
        rank_timeout: float = 600.0,
        graphs: bool | None = None,
        compile: bool = False,
        sync_batch_norm: bool = True,
        split: Literal["auto", "always"] = "auto",
        scheduler: object | None = None,
        validation_loss: str | Callable[..., Any] | None = None,
        shard_weights: bool = False,
    ) -> None:
        self._model = model
        self._engine = engines.for_model(model)
        objective = validation = Objective(self._engine, loss, metrics)
        callables = list(objective.callables)
        if validation_loss is not None:
            validation = Objective(self._engine, validation_loss, metrics)
            callables.append(unwrapped(validation_loss))
        world = engines.join_world(positive("rank_timeout", rank_timeout) if distributed else None)
        try:
            options = Options(
                model,
                _checked_optimizer(optimizer),
                resolve(devices, self._engine.visible_gpus, place_on_machine(world)),
                loss=unwrapped(loss),
                callables=callables,
                scheduler=scheduler,
                seed=seed,
                deterministic=deterministic,
                threads=threads,
                precision=precision,
                clip_norm=clip_norm,
                reducer=reducer,
                strict_gradients=strict_gradients,
                skip_non_finite=skip_non_finite,
                graphs=graphs,
                compile=compile,
                sync_batch_norm=sync_batch_norm,
                split=split,
                shard_weights=shard_weights or self._engine.is_sharded(model),
            )
            core = LockstepCore if options.shard_weights else Core
            self._core: Core = core(self._engine, options, world, objective)
        except BaseException:
            world.close()
            raise
        self._programs = Programs.of(options, objective, validation)

    @property
    def devices(self) -> list[str]:
        """This process's devices, by name."""
        return [str(device) for device in self._core.devices]

    @property
    def rank(self) -> int:
        """This process's place in its job, from 0."""
        return self._core.world.rank

    @property
    def world_size(self) -> int:
        """How many ranks the job has: 1 for a process that is alone."""
        return self._core.world.size

    @property
    def steps(self) -> int:
        """How many updates have been made."""
        return self._core.counters.steps

    @property
    def skipped_steps(self) -> int:
        """How many steps were dropped: for being all padding, or for gradients that overflowed."""
        return self._core.counters.skipped_steps

    def timings(self, *, reset: bool = False) -> Timings:
        """Return where the time of the steps so far has gone. ``reset`` starts the count afresh."""
        with self._core.turn(if_closed=True):
            counters = self._core.counters
            counted = counters.take_timings() if reset else counters.timings
            return replace(counted, compute=list(counted.compute))

    def train_batch(self, x: object, y: object) -> None:
        """Run forward and backward on every device, and add the gradients to the pending step.

        Several calls before one ``step`` act as one large batch, if the loss is one mean or a sum.
        Any other loss is averaged over them by rows. If a device fails, the whole pending step is
        dropped and the trainer stays usable.
        """
        with self._core.turn():
            with self._core.failing_together():
                batch = self._programs.read(x, y)
            self._core.train(batch, self._programs.training)
            self._core.group.guard_gradients()

    trainBatch = train_batch  # noqa: N815  DJL's spelling

    def step(self) -> StepResult:
        """Reduce the pending gradients, check them, and update the weights."""
        with self._core.turn():
            return self._core.step(StepRequest(self._programs.training.names)).result()

    def fit(
        self,
        train: Dataset,
        validation: Dataset | None = None,
        epochs: int = ONE_UNLESS_BY_STEPS,
        *,
        max_steps: int | None = None,
        validate_every: int | None = None,
        accumulate: int = 1,
        listeners: Sequence[Listener] = (),
        progress: bool = True,
        monitor: str | None = None,
        maximize: bool | None = None,
        checkpoint_dir: PathLike | None = None,
        checkpoint_every: int | None = None,
        trained_only: bool = False,
        strict_resume: bool = True,
    ) -> list[dict[str, float]]:
        """Train on ``(x, y)`` batches. Return each epoch's ``train_loss`` and the like.

        Args:
            max_steps: End after so many updates. With no ``epochs``, the data is gone over as often
                as that takes.
            validate_every: Have results after every so many updates, and not after each epoch.
            accumulate: The batches in one step. An epoch's last step may have fewer.
            monitor: The result that chooses ``best.safetensors`` and moves ``ReduceLROnPlateau``.
                By default it is the validation loss, else the training loss.
            maximize: Whether more of that is better. The loss and well-known metrics need not say.
            checkpoint_dir: Save there with each result, every ``checkpoint_every`` steps, and on
                Ctrl-C or SIGTERM. Called again with that folder, ``fit`` goes on where it was.
            trained_only: Leave the weights that were frozen all along out of the checkpoints.
            strict_resume: Refuse a folder whose run had other data, validation or loss, or cannot
                be taken up exactly. False goes on, and keeps that run's models in a subfolder.
        """
        self._require_open()
        plan = Plan(
            train=train,
            validation=validation,
            asked_epochs=epochs,
            max_steps=max_steps,
            validate_every=validate_every,
            accumulate=accumulate,
            monitor=monitor,
            maximize=maximize,
            folder=None if checkpoint_dir is None else a_path(checkpoint_dir),
            checkpoint_every=checkpoint_every,
            trained_only=trained_only,
            strict_resume=strict_resume,
        )
        if validation is not None:
            self._programs.require_a_validation_loss()
        hearing = [*([Display()] if progress and self.rank == 0 else []), *listeners]
        return Run(self, self._core, self._programs, plan, hearing).go()

    def evaluate(self, dataset: Dataset) -> dict[str, float]:
        """Return the loss and the metrics over all rows. A pending step is left as it is."""
        self._require_open()
        self._programs.require_a_validation_loss()
        world, read = self._core.world, self._programs.read
        return run_pass(dataset, "evaluation", world, self._evaluate, read)

    def predict(self, x: object) -> Tree:
        """Return the model's output as NumPy arrays, in row order. ``x`` may be a data set."""
        self._require_open()
        detector = self._programs.detector
        with self._core.predicting():
            return detector.predict(self._core, x) if detector else predict(self._core, x)

    def state_dict(self) -> dict[str, Array]:
        """Return host copies of the weights and the statistics, under the model's own names."""
        with self._core.turn():
            state = self._core.host_weights()
        return {name: x for name, x in state.items() if not name.startswith(BESIDE_THE_MODEL)}

    def save(self, path: PathLike, *, trained_only: bool = False) -> None:
        """Write a checkpoint, without any pending step. A failure leaves an earlier file whole.

        ``trained_only`` leaves out the weights that were frozen all along, as LoRA's base is.
        """
        with self._core.turn():
            checkpoints.save(self._core, a_path(path), trained_only=trained_only)

    def load(self, path: PathLike, *, weights_only: bool = False) -> None:
        """Read a checkpoint, or a plain safetensors file of weights, and drop any pending step.

        A file that is damaged or does not fit raises ``CheckpointError``, and changes nothing.
        """
        with self._core.turn():
            contents = checkpoints.read_for(self._core, a_path(path))
            checkpoints.load(self._core, contents, weights_only)

    def export(self, path: PathLike, x: object) -> None:
        """Write the model as ONNX, for any number of rows. ``x`` is an example of its input."""
        if self._core.setup.shards_weights:
            raise TrainBridgeError(
                "Sharded weights cannot be exported. Save a checkpoint, and export from a trainer "
                "of one process that has loaded it."
            )
        example = read_rows(x, None).take(np.zeros(2, np.int64))
        with self._core.turn():
            if self.rank > 0:
                return
            with self._core.using(), replacing(a_path(path)) as draft:
                self._core.group.sync(example, Purpose.INFERENCE)
                self._engine.export(self._model, example.inputs, draft)

    def close(self) -> None:
        """Wait for a call in progress, drop any pending step, and stop the threads."""
        with self._core.turn(if_closed=True):
            was_open = self._core.is_open
            try:
                self._core.close()
            finally:
                if was_open:
                    self._core.world.close()

    def __enter__(self) -> "Trainer":
        self._require_open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _evaluate(self, batch: Batch | None) -> Totals:
        with self._core.turn():  # For each batch, so that other callers get a word in.
            return self._core.evaluate(batch, self._programs.validation)

    def _require_open(self) -> None:
        with self._core.turn():
            pass


def _checked_optimizer(optimizer: object) -> object:
    if optimizer is None:
        return Adam()
    is_our_class = isinstance(optimizer, type) and issubclass(optimizer, Optimizer)
    is_an_engines = any(hasattr(optimizer, method) for method in ("step", "update_multi_precision"))
    if (
        isinstance(optimizer, Optimizer)
        or is_an_engines
        or (isinstance(optimizer, (list, tuple)) and optimizer)
        or (callable(optimizer) and not is_our_class)
    ):
        return optimizer
    raise TrainBridgeError(
        f"The optimizer is {optimizer!r}. Give SGD(lr), Adam() or AdamW(), one of the engine's "
        "own, or a function such as lambda params: torch.optim.RMSprop(params)."
    )
