"""The folder of one run: its last few checkpoints and its best, for one live process at a time."""

import errno
import itertools
import os
import re
import shlex
import shutil
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from trainbridge.errors import CheckpointError
from trainbridge.ranks.world import World
from trainbridge.storage.atomic import clear_drafts, replacing

Scope = Callable[[], AbstractContextManager[None]]
_KEPT = 3
_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP
_BEST = "best.safetensors"
_NUMBERED = re.compile(r"batch-(\d+)\.safetensors")


def lock_folder(path: Path) -> Any:
    """Make a folder, and hold it until ``release``, or until this process dies in any way."""
    from filelock import FileLock, Timeout

    lock = FileLock(path / ".lock", thread_local=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout as error:
        raise CheckpointError(
            f"{path} is in use by another live run. Stop that one, or name another folder. On "
            f"a file system without locks, a killed run may have left {path / '.lock'} to delete."
        ) from error
    except (OSError, NotImplementedError) as error:
        if getattr(error, "errno", errno.ENOSYS) in _NO_LOCKS:
            raise CheckpointError(
                f"{path} is on a file system without locks, so a second run could not be kept out "
                "of it. Mount it with locks, or name a folder on another."
            ) from error
        raise CheckpointError(f"{path} cannot be written: {error}. Name another folder.") from error
    return lock


def way_back_from(path: Path) -> str | None:
    """Say how a run can go on without this checkpoint, if it is the newest in a run's folder."""
    kept = _numbered(path.parent) if _NUMBERED.fullmatch(path.name) and path.is_file() else []
    if path not in kept[-1:]:
        return None
    names = [str(path), f"{path}.unread"]
    command = 'move "{}" "{}"'.format(*names) if os.name == "nt" else shlex.join(["mv", *names])
    outcome = f"go on from {kept[-2].name}" if len(kept) > 1 else "start the run again"
    return f"The file has been left as it is. To {outcome}, run `{command}` and call fit again."


class RunFolder:
    """Only rank 0 touches it, so the other machines need not see it."""

    def __init__(self, path: Path, world: World) -> None:
        self._path = path
        self._lock: Any = None
        latest, earlier = world.from_first("a run's folder", self._open)
        self.latest = None if latest is None else path / latest
        self._earlier: Path = path / earlier
        self._keeps_earlier = self._drops_best = latest is None

    def keep_earlier(self, *, with_a_new_best: bool) -> Path:
        """Have the next save first put the latest and the best in a subfolder, and return that."""
        self._keeps_earlier = True
        self._drops_best |= with_a_new_best
        return self._earlier

    def add(
        self,
        batches: int,
        save: Callable[[Path], None],
        *,
        best: bool,
        as_best: Scope = nullcontext,
    ) -> None:
        if self._lock is None:
            return
        if self._keeps_earlier:
            self._set_aside()
        # The best goes first: after a kill between the two, the run comes to this point again.
        if best:
            with as_best():
                save(self._path / _BEST)
        save(self._path / f"batch-{batches:09d}.safetensors")
        for old in _numbered(self._path)[:-_KEPT]:
            old.unlink()

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def _open(self) -> tuple[str | None, str]:
        self._lock = lock_folder(self._path)
        clear_drafts(self._path)
        names = (f"earlier-{number}" for number in itertools.count(1))
        return (
            next((file.name for file in reversed(_numbered(self._path))), None),
            next(name for name in names if not (self._path / name).exists()),
        )

    def _set_aside(self) -> None:
        """They are copied, since the run must still find them if it is killed before its save."""
        best = self._path / _BEST
        for file in self.latest, best:
            if file and file.exists():
                with replacing(self._earlier / file.name) as draft:
                    shutil.copy(file, draft)
        if self._drops_best and best.exists():
            best.unlink()
            if self.latest is None:
                message = f"{best} is of another run. It is now in {self._earlier}."
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        self._keeps_earlier = False


def _numbered(folder: Path) -> list[Path]:
    matches = (_NUMBERED.fullmatch(file.name) for file in folder.iterdir())
    return [folder / m[0] for m in sorted(filter(None, matches), key=lambda m: int(m[1]))]
