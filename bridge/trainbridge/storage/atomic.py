"""Replacing a file so that a kill or a full disk leaves either the old one or the new, whole."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from trainbridge.errors import CheckpointError

_NO_LOCK = OSError, NotImplementedError
# Java's drafts have other names, since its locks and ours do not see each other.
_DRAFTS = f".{'[0-9a-f]' * 32}.partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a name to write to. It becomes ``path`` if the block ends without an error.

    As with ``open``, a link is followed, and a file that is there keeps its permissions.
    """
    try:
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(target) and not target.is_file():
            raise CheckpointError(
                f"{path} cannot be written: it is a folder, a device or a loop of links. Name a "
                "file in a folder."
            )
        clear_drafts(target.parent)
        with _new_draft(target.parent) as draft:
            draft.touch(0o600 if target.exists() else 0o666, exist_ok=False)
            yield draft
            _sync(draft, os.O_RDWR)  # Windows syncs only what is open for writing.
            _copy_permissions(target, draft)
            draft.replace(target)
        with suppress(OSError):  # Not every file system can sync a folder.
            _sync(target.parent, os.O_RDONLY)
    except OSError as error:
        raise CheckpointError(
            f"{path} cannot be written: {error}. Any earlier file there is whole. Free some "
            "space, or name another place."
        ) from error


def clear_drafts(folder: Path) -> None:
    """Delete what killed saves have left. The draft of a live one is locked, and stays."""
    from filelock import SoftFileLock

    for draft in folder.glob(_DRAFTS):
        with suppress(*_NO_LOCK):
            with (lock := _lock(draft)):
                # Where flock is missing, some versions of filelock break another's soft lock.
                is_dead = not isinstance(lock, SoftFileLock)
            if is_dead:
                _delete(draft)


@contextmanager
def _new_draft(folder: Path) -> Iterator[Path]:
    draft = folder / f".{uuid.uuid4().hex}.partial"
    with ExitStack() as ending:
        ending.callback(_delete, draft)
        with suppress(*_NO_LOCK):  # On a mount without locks, nobody can clear it either.
            ending.enter_context(_lock(draft))
        yield draft


def _lock(draft: Path) -> AbstractContextManager[object]:
    from filelock import FileLock

    return FileLock(draft.with_suffix(".lock"), timeout=0)


def _delete(draft: Path) -> None:
    for leftover in (draft, draft.with_suffix(".lock")):
        with suppress(OSError):
            leftover.unlink()


def _copy_permissions(old: Path, new: Path) -> None:
    """Do as much as this user may. Where the mode cannot be set, the new file stays private."""
    with suppress(AttributeError, OSError):  # Windows has no chown.
        os.chown(new, -1, old.stat().st_gid)
        os.chown(new, old.stat().st_uid, -1)
    with suppress(OSError):
        shutil.copystat(old, new)  # Unlike copymode, it takes an access control list along.
        os.utime(new)


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
