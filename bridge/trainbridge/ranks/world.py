"""The ranks of a job, as a trainer talks to them. A lone process is a world of one."""

import io
import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple, Protocol

import numpy as np

from trainbridge import errors
from trainbridge.errors import TrainBridgeError, WorkerError
from trainbridge.values.batch import shard_sizes
from trainbridge.values.scopes import NOTHING
from trainbridge.values.trees import Array

_FAILED, _STEP, _IN_A_PASS = "failed", "a step", "inside a pass, at "


class Waitable(Protocol):
    def wait(self) -> object: ...


class Link(Protocol):
    """The collectives. Each raises ``RuntimeError`` if a rank is dead or silent for too long."""

    rank: int
    size: int

    def gather(self, message: bytes) -> list[bytes]: ...

    def broadcast(self, data: bytes, length: int) -> bytes: ...

    def start_sum(self, values: Any) -> Waitable:
        """Begin to sum a flat NumPy array or PyTorch tensor over the ranks, in place."""

    def use_nccl(self) -> None: ...

    def close(self) -> None: ...


class _Message(NamedTuple):
    topic: str
    summing: bool  # Whether the rank has begun a round of sums.
    payload: bytes


def is_in_a_job() -> bool:
    """Look without loading PyTorch, which a lone MXNet trainer should not pay for."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_world_size() > 1)
    return {"RANK", "MASTER_ADDR"} <= os.environ.keys() and os.environ.get("WORLD_SIZE", "1") != "1"


class World:
    """Nobody waits for a collective before a meeting, at which a rank that has failed can say so.

    Gradients are summed in rounds, of one sum for each bucket. A rank may begin a round before the
    step's meeting. If that meeting then turns out to be something else, all play the round out.
    """

    def __init__(self, link: Link | None = None, timeout: float = 0) -> None:
        self._link = link
        self._timeout = timeout
        self._loss: str | None = None
        self._round: Sequence[Any] = ()  # The buffers of a round, as the last step agreed them.
        self._sums: list[Waitable] = []
        self._others_are_summing = False
        # NCCL's kernel spins until all have joined, and may keep its own rank from the meeting.
        self.sums_before_meeting = False
        self.rank, self.size = (link.rank, link.size) if link else (0, 1)

    def exchange(self, topic: str, value: Any = None) -> list[Any]:
        """Return every rank's plain value, or raise the error that one of them has had."""
        if self._link is None:
            return [value]
        return [json.loads(m.payload) for m in self._meet(topic, json.dumps(value).encode())]

    def gather(self, topic: str, numbers: Array) -> list[Array]:
        """Return every rank's flat array of doubles."""
        return [np.frombuffer(m.payload) for m in self._meet(topic, numbers.tobytes())]

    def gather_arrays(self, topic: str, arrays: Sequence[Array]) -> list[list[Array]]:
        return [_unpacked(message.payload) for message in self._meet(topic, _packed(arrays))]

    def report_step(self, numbers: Array) -> list[Array]:
        """Gather at the one meeting of a step, which alone lets a round of sums go on."""
        return self.gather(_STEP, numbers)

    def share(self, topic: str, arrays: Sequence[Array]) -> dict[int, list[Array]]:
        """Return the arrays of each rank that has rows in this pass. The others wait it out."""
        return {
            rank: _unpacked(message.payload)
            for rank, message in enumerate(self._meet(_IN_A_PASS + topic, _packed(arrays)))
            if message.topic.startswith(_IN_A_PASS)
        }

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
        with self._linked() as link:
            return link.broadcast(data, length)

    @property
    def sums_begun(self) -> int:
        return len(self._sums)

    def has_agreed_on(self, buffers: Sequence[Any]) -> bool:
        return buffers is self._round

    def agree_on(self, buffers: Sequence[Any]) -> None:
        self._round = buffers

    def start_sum(self, bucket: int) -> None:
        assert bucket == len(self._sums), "every rank sums the buckets in one order"
        with self._linked() as link:
            self._sums.append(link.start_sum(self._round[bucket]))

    def end_round(self) -> None:
        """Wait for the sums, and first send whatever this rank has not."""
        self._send_nothing()
        sums, self._sums, self._others_are_summing = self._sums, [], False
        with self._linked():
            for waitable in sums:
                waitable.wait()

    def abandon_round(self) -> None:
        """After a meeting, play out the round that any rank had begun."""
        if self._sums or self._others_are_summing:
            self.end_round()

    def use_nccl(self) -> None:
        with self._linked() as link:
            link.use_nccl()
        self.sums_before_meeting = True

    def own_rows(self, rows: int, least_rows: int) -> slice:
        """Return this rank's part of a batch that all have. It may be empty."""
        sizes = shard_sizes(rows, self.size, least_rows)
        return slice(sum(sizes[: self.rank]), sum(sizes[: self.rank + 1]))

    def announcing(self) -> AbstractContextManager[None]:
        """Have an error in this block raised on the other ranks too, at their next meeting."""
        return NOTHING if self._link is None else self._announcing()

    def close(self) -> None:
        if self._link is not None:
            self._link.close()

    @contextmanager
    def _announcing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_known_to_all(error):
                described = json.dumps(errors.describe(known_to_all(error)))
                with suppress(WorkerError):
                    if self.sums_before_meeting:
                        self._send_nothing()
                    self._gather(_FAILED, described.encode())
                    self.abandon_round()
            raise

    def _send_nothing(self) -> None:
        """Send NaN for the rest of the round, so that nobody can take its sums for good."""
        for bucket in range(len(self._sums), len(self._round)):
            self._round[bucket][:] = math.nan
            self.start_sum(bucket)

    def _meet(self, topic: str, payload: bytes) -> list[_Message]:
        while True:
            messages = self._gather(topic, payload)
            topics = [message.topic for message in messages]
            if set(topics) != {_STEP}:
                self.abandon_round()
            if _FAILED in topics:
                failure = json.loads(messages[rank := topics.index(_FAILED)].payload)
                kind = getattr(errors, failure["kind"], WorkerError)
                raise known_to_all(kind(f"On rank {rank}: {failure['message']}"))
            busy = {other for other in topics if other.startswith(_IN_A_PASS)}
            if len(busy or set(topics)) > 1:
                raise known_to_all(
                    TrainBridgeError(
                        f"The ranks are out of step: in order, they are at {', '.join(topics)}. "
                        "Make the same calls on every rank."
                    )
                )
            if not busy or topic in busy:
                return messages

    def _gather(self, topic: str, payload: bytes) -> list[_Message]:
        with self._linked() as link:
            frames = link.gather(b"%d%s\0%s" % (bool(self._sums), topic.encode(), payload))
        parts = (frame.partition(b"\0") for frame in frames)
        messages = [_Message(head[1:].decode(), head[:1] == b"1", rest) for head, _, rest in parts]
        self._others_are_summing = any(message.summing for message in messages)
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
                f"silent for {self._timeout:g} s. Start the job again from its checkpoint, or "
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
