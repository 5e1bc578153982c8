"""A safetensors file with a record in JSON, a format version and a checksum."""

import hashlib
import json
import math
import mmap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainbridge.errors import CheckpointError
from trainbridge.values.sources import Source, source_of
from trainbridge.values.trees import Array

FORMAT = 2
OURS = "trainbridge/"  # Begins every name that is not a weight's.
_BLOCK = 1 << 18  # Elements.
_TYPES = {
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "BOOL": "?",
    "C64": "<c8",
}
_TYPE_NAMES = {np.dtype(code): name for name, code in _TYPES.items()}


@dataclass(frozen=True)
class Contents:
    arrays: dict[str, Array]
    record: dict[str, Any] | None  # None for a plain file of weights.
    origin: str  # For messages.


def is_storable(dtype: np.dtype[Any]) -> bool:
    return dtype in _TYPE_NAMES


def write(path: Path, sources: Mapping[str, Source], record: dict[str, Any]) -> None:
    """The library's writer wants every array on the host at once, which would double the memory."""
    layout, text = _layout(sources), json.dumps(record)

    def header(checksum: str) -> bytes:
        notes = {"format": str(FORMAT), "record": text, "sha256": checksum}
        described = {"__metadata__": {OURS + key: note for key, note in notes.items()}, **layout}
        encoded = json.dumps(described, separators=(",", ":")).encode()
        encoded += b" " * (-len(encoded) % 8)
        return len(encoded).to_bytes(8, "little") + encoded

    digest = _digest_of(FORMAT, text)
    start = len(header(digest.hexdigest()))  # Every checksum is equally long.
    with path.open("wb") as file:
        for name, source in sorted(sources.items()):
            file.seek(start + layout[name]["data_offsets"][0])
            file.writelines(_digested(digest, name, source))
        file.seek(0)
        file.write(header(digest.hexdigest()))


def notes_of(path: Path) -> dict[str, str]:
    """Read the header alone, so that a file of another kind is refused at once, however large."""
    from safetensors import SafetensorError, safe_open

    try:
        if path.exists() and not path.is_file():
            raise CheckpointError(f"{path} is not a file. Name one checkpoint, not its folder.")
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except SafetensorError as error:
        raise _damaged(str(path), error) from error
    except (OSError, MemoryError) as error:
        raise _unreadable(path, error) from error


def bytes_of(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, MemoryError) as error:
        raise _unreadable(path, error) from error


def decode(data: bytes, notes: Mapping[str, str], origin: str) -> Contents:
    from safetensors import SafetensorError, deserialize

    try:
        tensors = deserialize(data)  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        raise _damaged(origin, error) from error
    return _checked(tensors, notes, origin)


def mapped(path: Path, notes: Mapping[str, str]) -> Contents:
    """Leave the arrays in the file until they are used. ``notes_of`` has checked its layout."""
    try:
        with path.open("rb") as file:
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    except OSError as error:
        raise _unreadable(path, error) from error
    start = 8 + int.from_bytes(data[:8], "little")
    layout = json.loads(bytes(data[8:start]))
    layout.pop("__metadata__", None)
    for tensor in layout.values():
        tensor["data"] = data[start:][slice(*tensor["data_offsets"])]
    return _checked(layout.items(), notes, str(path))


def _checked(tensors: Iterable[tuple[str, Any]], notes: Mapping[str, str], origin: str) -> Contents:
    arrays = {name: _as_array(origin, name, tensor) for name, tensor in tensors}
    if not any(name.startswith(OURS) for name in (*notes, *arrays)):
        return Contents(arrays, None, origin)
    written, text = notes.get(OURS + "format", ""), notes.get(OURS + "record", "")
    version = int(written) if written.isdecimal() else 0
    if version > FORMAT:
        raise CheckpointError(
            f"{origin} is of format {version}, which is newer than this trainbridge's {FORMAT}. "
            "Upgrade trainbridge."
        )
    digest = _digest_of(version, text)
    for name, array in sorted(arrays.items()):
        for _ in _digested(digest, name, source_of([array])):
            pass
    if not version or notes.get(OURS + "sha256") != digest.hexdigest():
        raise CheckpointError(
            f"{origin} has been altered: its checksum is wrong. Restore it, or use an earlier one."
        )
    return Contents(arrays, json.loads(text), origin)


def _layout(sources: Mapping[str, Source]) -> dict[str, Any]:
    layout, end = {}, 0
    # The widest types go first, so that every array is aligned.
    for name, (shape, dtype, _) in sorted(sources.items(), key=lambda s: -s[1].dtype.itemsize):
        if not is_storable(dtype):
            raise CheckpointError(f"{name} holds {dtype}, which safetensors lacks. Convert it.")
        start, end = end, end + math.prod(shape) * dtype.itemsize
        layout[name] = {"dtype": _TYPE_NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    return layout


def _digest_of(version: int, record: str) -> "hashlib._Hash":
    return hashlib.sha256((record if version == 1 else f"{version}{record}").encode())


def _digested(digest: "hashlib._Hash", name: str, source: Source) -> Iterator[memoryview]:
    digest.update(json.dumps([name, source.dtype.name, source.shape]).encode())
    for block in source.blocks(_BLOCK):
        data = block.view(np.uint8).data
        digest.update(data)
        yield data


def _as_array(origin: str, name: str, tensor: dict[str, Any]) -> Array:
    values: Array
    if tensor["dtype"] == "BF16":  # The upper half of a float32. NumPy has no such type.
        values = (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16).view("<f4")
    elif tensor["dtype"] in _TYPES:
        values = np.frombuffer(tensor["data"], _TYPES[tensor["dtype"]])
    else:
        raise CheckpointError(f"{origin} holds {name} as {tensor['dtype']}. Convert it to F32.")
    return values.reshape(tensor["shape"])


def _damaged(origin: str, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"{origin} is cut off, damaged or not a safetensors file ({error}). Restore it, or use an "
        "earlier one. Pickles, such as those of torch.save, are never read."
    )


def _unreadable(path: Path, error: Exception) -> CheckpointError:
    if isinstance(error, MemoryError):
        return CheckpointError(
            f"{path} is too large to read: loading takes twice a file's size in memory. Check that "
            "it is the checkpoint, or free some memory."
        )
    return CheckpointError(f"{path} cannot be read: {error}. Check the path.")
