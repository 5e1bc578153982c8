"""Writing a folder that transformers or peft opens."""

import copy
import tempfile
import warnings
from pathlib import Path
from typing import Any

from trainbridge.errors import CheckpointError
from trainbridge.java_graphs.pretrained.loading import ADAPTER_CONFIG, BASE_CONFIG, Loaded

_WHOLE_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
_TOKENIZER_EXTRAS = ("added_tokens.json", "special_tokens_map.json", "chat_template.jinja")


def save(model: Any, loaded: Loaded, folder: Path) -> None:
    """``model`` is the loaded one with its present weights."""
    is_adapter = loaded.is_adapter
    if (folder / ("config.json" if is_adapter else ADAPTER_CONFIG)).exists():
        raise CheckpointError(
            f"{folder} holds {'a whole model' if is_adapter else 'an adapter'}, and the two would "
            "be opened as one. Name another folder."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Files are replaced, and never written over, since a loaded model has its own mapped.
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
            _write(model, loaded, Path(scratch))
            _move(Path(scratch), folder)
    except OSError as error:
        raise CheckpointError(f"{folder} cannot be written: {error}. Name another.") from error
    if isinstance(loaded.tokenizer, Exception):
        raise CheckpointError(
            f"The model is saved in {folder}, but not its tokenizer: {loaded.tokenizer}"
        )
    if loaded.tokenizer is None and not loaded.processor:
        warnings.warn(
            f"{folder} gets no tokenizer or processor: its source has none.", stacklevel=1
        )


def _write(model: Any, loaded: Loaded, draft: Path) -> None:
    if loaded.is_adapter:
        model.save_pretrained(draft, save_embedding_layers=False)  # "auto" would ask the hub.
        _add_left_out(model, loaded, draft / "adapter_model.safetensors")
        base = model.get_base_model()
        config = copy.deepcopy(base.config)
        config.architectures = [type(base).__name__]
        config.to_json_file(draft / BASE_CONFIG)
    else:
        model._keys_to_ignore_on_save = None  # Marian's positions train, and would be left out.
        model.save_pretrained(draft)
    if hasattr(loaded.tokenizer, "save_pretrained"):
        loaded.tokenizer.save_pretrained(draft)
    for name, content in loaded.processor.items():
        (draft / name).write_bytes(content)


def _add_left_out(model: Any, loaded: Loaded, file: Path) -> None:
    """peft saves neither BatchNorm's statistics nor every new weight, but loads what is there."""
    from safetensors.torch import load, save_file

    moved = {
        name: x.contiguous()
        for name, x in model.named_buffers()
        if name.endswith((".running_mean", ".running_var"))
        and not {"modules_to_save", "original_module"} & set(name.split("."))
    }
    weights = dict(model.named_parameters(remove_duplicate=False))
    moved |= {name: weights[name].detach().clone().contiguous() for name in loaded.beside_adapter}
    if moved:
        save_file(load(file.read_bytes()) | moved, file, {"format": "pt"})


def _move(draft: Path, folder: Path) -> None:
    """An earlier save may have left other files, which would be opened along with these."""
    replaced = [
        *(_WHOLE_WEIGHTS if (draft / "config.json").exists() else ()),
        *(_TOKENIZER_EXTRAS if (draft / "tokenizer_config.json").exists() else ()),
    ]
    outdated = {file for pattern in replaced for file in folder.glob(pattern)}
    for file in [file for file in draft.rglob("*") if file.is_file()]:
        target = folder / file.relative_to(draft)
        if file.name != "README.md" or not target.exists():  # That may be the user's own.
            target.parent.mkdir(exist_ok=True)
            outdated.discard(file.replace(target))
    for file in outdated:
        file.unlink()
