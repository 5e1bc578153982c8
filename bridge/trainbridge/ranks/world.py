"""The ranks of a job, as a trainer talks to them. A lone process is a world of one."""

import io
import json
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from trainbridge import errors
from trainbridge.errors import TrainBridgeError, UnsplittableError, WorkerError, is_fatal_to_card
from trainbridge.values.batch import shard_sizes
from trainbridge.values.scopes import NOTHING
from trainbridge.values.trees import Array

# The topics that let a round of reductions go on.
STEP, STEP_RESULTS = "a step", "the last step's results"
_FAILED, _IN_A_PASS = "failed", "inside a pass, at "
Made = TypeVar("Made")


class Waitable(Protocol):
    def wait(self) -> object: ...


class Link(Protocol):
    """The collectives. Each raises ``RuntimeError`` if a rank is dead or silent for too long."""

    rank: int
    size: int

    def gather(self, message: bytes) -> list[bytes]: ...

    def broadcast(self, array: Array) -> None:
        """Fill a contiguous array with rank 0's."""

    def start_all_reduce(self, flat: Any) -> Waitable:
        """Sum a NumPy array or a PyTorch tensor over the ranks, in place."""

    def start_reduce_scatter(self, flat: Any, shard: Any, tag: int) -> Waitable:
        """Leave in ``shard`` the sum of this rank's equal part of every rank's ``flat``."""

    def all_gather(self, flats: Sequence[Any]) -> None:
        """Fill each tensor in place with every rank's own equal part of it."""

    def serve(self, answer: Callable[[Any], Array]) -> None: ...

    def ask(self, rank: int, question: Any) -> Array: ...

    def use_nccl(self) -> None: ...

    def abort_nccl(self) -> None: ...

    def close(self, has_lost_a_rank: bool) -> None: ...


# For each bucket of a step, what starts its reduction from whatever it holds.
Round = Sequence[Callable[[Link], Waitable]]


class _Message(NamedTuple):
    topic: str
    is_reducing: bool  # Whether the rank has begun a round.
    payload: bytes


class World:
    """Nobody waits for gradients before an exchange of messages, in which a failure can be told.

    Gradients are reduced in rounds, of one collective for each bucket. A rank may begin a round
    before the step's exchange. If that turns out to be about something else, all finish the round.
    """

    def __init__(self, link: Link | None = None, timeout: float = 0) -> None:
        self._link = link
        self.timeout = timeout
        self._loss: str | None = None
        self._round: Round = ()  # As the last step agreed it.
        self._reductions: list[Waitable] = []
        self._others_are_reducing = False
        self._owes_round = False  # The others wait for it, and hear of no failure until it ends.
        # NCCL's kernel spins until all have joined, and may keep its own rank from the exchange.
        # So every rank then begins the round before it.
        self.has_nccl = False
        self.rank, self.size = (link.rank, link.size) if link else (0, 1)

    def exchange(self, topic: str, value: Any = None) -> list[Any]:
        """Return every rank's plain value, or raise the error that one of them has had."""
        if self._link is None:
            return [value]
        return [json.loads(m.payload) for m in self._exchange(topic, json.dumps(value).encode())]

    def gather(self, topic: str, numbers: Array) -> list[Array]:
        """Return every rank's flat array of doubles."""
        return [np.frombuffer(m.payload) for m in self._exchange(topic, numbers.tobytes())]

    def gather_arrays(self, topic: str, arrays: Sequence[Array]) -> list[list[Array]]:
        return [_unpacked(message.payload) for message in self._exchange(topic, _packed(arrays))]

    def share(self, topic: str, arrays: Sequence[Array]) -> dict[int, list[Array]]:
        """Return the arrays of each rank that has rows in this pass. The others wait it out."""
        return {
            rank: _unpacked(message.payload)
            for rank, message in enumerate(self._exchange(_IN_A_PASS + topic, _packed(arrays)))
            if message.topic.startswith(_IN_A_PASS)
        }

    def share_numbers(self, topic: str, numbers: Array) -> list[Array]:
        """Return the flat array of doubles of each rank that has rows in this pass."""
        messages = self._exchange(_IN_A_PASS + topic, numbers.tobytes())
        return [np.frombuffer(m.payload) for m in messages if m.topic.startswith(_IN_A_PASS)]

    def across(self, topic: str, arrays: Sequence[Array]) -> tuple[list[list[Array]], int]:
        """Return the same as a list, and this rank's place in it."""
        shared = self.share(topic, arrays) if self._link else {0: list(arrays)}
        return list(shared.values()), list(shared).index(self.rank)

    def from_first(self, topic: str, make: Callable[[], Any]) -> Any:
        """Call ``make`` on rank 0 alone, and return its plain value on all."""
        with self.announcing():
            value = make() if self.rank == 0 else None
        return self.exchange(topic, value)[0]

    def bytes_from_first(self, topic: str, make: Callable[[], bytes]) -> bytes:
        with self.announcing():
            data = make() if self.rank == 0 else b""
        length = self.exchange(topic, len(data))[0]
        if self._link is None:
            return data
        array = (
            np.empty(length, np.uint8) if self.rank else np.frombuffer(bytearray(data), np.uint8)
        )
        self.broadcast(array)
        return array.tobytes() if self.rank else data

    def object_from(self, rank: int, topic: str, make: Callable[[], Made]) -> Made:
        """Call ``make`` on one rank, and return a copy on all.

        The ranks of a job trust each other, as PyTorch's own collectives of objects do.
        """
        sent = pickle.dumps(make()) if rank == self.rank else b""
        made: Made = pickle.loads(self._exchange(topic, sent)[rank].payload)
        return made

    def broadcast(self, array: Array) -> None:
        with self._linked() as link:
            link.broadcast(array)

    @property
    def reductions_begun(self) -> int:
        return len(self._reductions)

    def has_agreed_on(self, round: Round) -> bool:
        return round is self._round

    def agree_on(self, round: Round, is_due: bool) -> None:
        self._round, self._owes_round = round, is_due

    def start_reduction(self, bucket: int, start: Callable[[Link], Waitable] | None = None) -> None:
        assert bucket == len(self._reductions), "every rank reduces the buckets in one order"
        with self._linked() as link:
            self._reductions.append((start or self._round[bucket])(link))

    def end_round(self) -> None:
        """Wait for the reductions, and first start whichever this rank has not."""
        self._owes_round = False
        self._start_the_rest()
        begun, self._reductions, self._others_are_reducing = self._reductions, [], False
        with self._linked():
            for waitable in begun:
                waitable.wait()

    def abandon_round(self) -> None:
        """After an exchange, finish the round that any rank had begun."""
        if self._reductions or self._others_are_reducing:
            self.end_round()

    def all_reduce(self, flat: Any) -> None:
        with self._linked() as link:
            link.start_all_reduce(flat).wait()

    def all_gather(self, flats: Sequence[Any]) -> None:
        with self._linked() as link:
            link.all_gather(flats)

    def serve(self, answer: Callable[[Any], Array]) -> None:
        """Answer the other ranks' questions on a thread of its own, until all have closed."""
        if self._link is not None:
            self._link.serve(answer)

    def ask(self, rank: int, question: Any) -> Array:
        """Put a plain value to another rank, whatever that is doing. Return the answer's bytes."""
        assert self._link is not None
        try:
            return self._link.ask(rank, question)
        except RuntimeError as error:
            raise WorkerError(
                f"Rank {rank} holds a part of the trainer's state, and has ended or is cut off. "
                f"Save before any rank ends, or go on from the last checkpoint. {error}"
            ) from error

    def use_nccl(self) -> None:
        with self._linked() as link:
            link.use_nccl()
        self.has_nccl = True

    def own_rows(self, rows: int, least_rows: int) -> slice:
        """Return this rank's part of a batch that all have. It may be empty."""
        sizes = shard_sizes(rows, self.size, least_rows)
        return slice(sum(sizes[: self.rank]), sum(sizes[: self.rank + 1]))

    def announcing(self) -> AbstractContextManager[None]:
        """Have an error in this block raised on the other ranks too, in their next exchange."""
        return NOTHING if self._link is None else self._announcing()

    def leave(self, cause: str) -> None:
        """The others are in a collective that this rank cannot join. Its end will tell them."""
        self._loss = cause

    def close(self) -> None:
        if self._link is not None:
            self._link.close(has_lost_a_rank=self._loss is not None)

    @contextmanager
    def _announcing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_known_to_all(error):
                self._announce(known_to_all(error))
            raise

    def _announce(self, error: Exception) -> None:
        is_fatal = is_fatal_to_card(error)
        if (self.has_nccl or self._owes_round) and not is_fatal:
            with suppress(WorkerError):
                self.end_round() if self._owes_round else self._start_the_rest()
        with suppress(WorkerError):
            self._gather(_FAILED, json.dumps(errors.describe(error)).encode())
            self._give_up(str(error)) if is_fatal else self.abandon_round()

    def _give_up(self, cause: str) -> None:
        """A rank has lost its card, so no round can end, and kernels would wait for it for ever."""
        assert self._link is not None
        self._loss, self._reductions = cause, []
        self._link.abort_nccl()

    def _start_the_rest(self) -> None:
        for bucket in range(len(self._reductions), len(self._round)):
            self.start_reduction(bucket)

    def _exchange(self, topic: str, payload: bytes) -> list[_Message]:
        while True:
            messages = self._gather(topic, payload)
            topics = [message.topic for message in messages]
            if _FAILED in topics:
                raise self._heard_of(messages)
            if set(topics) not in ({STEP}, {STEP_RESULTS}):
                self.abandon_round()
            busy = {other for other in topics if other.startswith(_IN_A_PASS)}
            if len(busy) > 1:
                paths = ", and ".join(sorted(busy)).replace(_IN_A_PASS, "to ")
                raise known_to_all(UnsplittableError(f"they took different paths, {paths}"))
            if not busy and len(set(topics)) > 1:
                raise known_to_all(
                    TrainBridgeError(
                        f"The ranks are out of step: in order, they are at {', '.join(topics)}. "
                        "Make the same calls on every rank."
                    )
                )
            if not busy or topic in busy:
                return messages

    def _heard_of(self, messages: Sequence[_Message]) -> Exception:
        failures: list[Exception] = []
        for rank, message in enumerate(messages):
            if message.topic == _FAILED:
                failure = json.loads(message.payload)
                kind = getattr(errors, failure["kind"], WorkerError)
                failures.append(kind(f"On rank {rank}: {failure['message']}"))
        fatal = next(filter(is_fatal_to_card, failures), None)
        self._give_up(str(fatal)) if fatal else self.abandon_round()
        return known_to_all(fatal or failures[0])

    def _gather(self, topic: str, payload: bytes) -> list[_Message]:
        with self._linked() as link:
            frames = link.gather(b"%d%s\0%s" % (bool(self._reductions), topic.encode(), payload))
        parts = (frame.partition(b"\0") for frame in frames)
        messages = [_Message(head[1:].decode(), head[:1] == b"1", rest) for head, _, rest in parts]
        self._others_are_reducing = any(message.is_reducing for message in messages)
        return messages

    @contextmanager
    def _linked(self) -> Iterator[Link]:
        assert self._link is not None
        if self._loss is None:
            try:
                yield self._link
                return
            except RuntimeError as error:
                self._loss = str(error)
        raise known_to_all(
            WorkerError(
                f"Rank {self.rank} has lost another rank, which has died, is cut off, or was "
                f"silent for {self.timeout:g} s. Start the job again from its checkpoint, or "
                f"raise the rank timeout. {self._loss}"
            )
        )


def _packed(arrays: Sequence[Array]) -> bytes:
    packed = io.BytesIO()
    np.savez(packed, *arrays)
    return packed.getvalue()


def _unpacked(payload: bytes) -> list[Array]:
    return list(np.load(io.BytesIO(payload)).values())


def is_known_to_all(error: BaseException) -> bool:
    return hasattr(error, "_known_to_all")


def known_to_all(error: Exception) -> Exception:
    """Mark an error that every rank raises, so that none announces it."""
    vars(error)["_known_to_all"] = True
    return error
