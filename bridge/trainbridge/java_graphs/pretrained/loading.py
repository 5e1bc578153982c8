"""Loading a model, or an adapter on its base, from the hub or from a folder."""

import importlib
import site
import sys
import sysconfig
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from trainbridge.errors import TrainBridgeError, is_installed_by_the_jar
from trainbridge.java_graphs.pretrained.tasks import Task, task_named, task_of

ADAPTER_CONFIG = "adapter_config.json"
# An adapter lacks such settings as num_labels. As config.json it would pass for a whole model's.
BASE_CONFIG = "base_config.json"
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json"),
    *("spiece.model", "sentencepiece.bpe.model", "tokenizer.model"),
)
_WHERE = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
# On a GPU, transformers would else fetch kernels from the hub and run them.
_NO_REMOTE_CODE = {"trust_remote_code": False, "use_kernels": False}


class Loaded(NamedTuple):
    model: Any
    task: Task
    new: Collection[str]  # The weights that the source lacks, which were drawn at random.
    beside_adapter: list[str]  # Those of them that peft would neither train nor save.
    tokenizer: Any  # Or None, or the error that kept it from loading.
    processor: dict[str, bytes]  # The files of an image processor's settings.

    @property
    def is_adapter(self) -> bool:
        return hasattr(self.model, "peft_config")


class _Place(NamedTuple):
    name: str
    where: dict[str, Any]

    def file(self, name: str) -> str | None:
        from transformers.utils.hub import cached_file

        with suppress(OSError):
            return cached_file(self.name, name, **self.where)
        return None


def require_libraries() -> None:
    """Their imports are over before anything is seeded."""
    if is_installed_by_the_jar() and "peft" not in sys.modules:  # It may just have added them.
        site.addsitedir(sysconfig.get_path("purelib"))
        importlib.invalidate_caches()
    try:
        import peft  # noqa: F401
        import transformers  # noqa: F401
    except ImportError as error:
        remedy = (
            "Run once with -Dtrainbridge.install=true, and the jar installs them."
            if is_installed_by_the_jar()
            else f'Install trainbridge\'s "huggingface" extra, or run: {sys.executable} -m pip '
            "install transformers peft"
        )
        raise TrainBridgeError(
            f"A pretrained model needs transformers and peft: {error}. {remedy}"
        ) from error


def load(source: str, task: str | None, options: Mapping[str, Any]) -> Loaded:
    import peft
    import transformers

    chosen = None if task is None else task_named(task)
    given = {**_NO_REMOTE_CODE, "dtype": options.get("torch_dtype", "float32"), **options}
    lora = given.pop("lora", None)
    # An adapter names its base, and must find it from any folder.
    name = str(Path(source).resolve()) if Path(source).is_dir() else source
    own = base = _Place(name, {key: given.pop(key) for key in _WHERE if key in given})
    adapter = None
    if own.file(ADAPTER_CONFIG):
        adapter = peft.PeftConfig.from_pretrained(name, **own.where)
        where = own.where | {"revision": adapter.revision, "subfolder": ""}
        base = _Place(str(adapter.base_model_name_or_path), where)
        if lora is not None:
            raise TrainBridgeError(f'{source} is an adapter already, so leave out "lora".')
    saved = own.file(BASE_CONFIG) if adapter else None
    settings = _Place(saved, {}) if saved else base
    if saved:  # The adapter holds any head that was made for other labels than the base's.
        given.setdefault("ignore_mismatched_sizes", True)
    trust, dtype = {"trust_remote_code": given.pop("trust_remote_code")}, given.pop("dtype")
    config, unused = transformers.AutoConfig.from_pretrained(
        settings.name, return_unused_kwargs=True, **settings.where, **trust, **given
    )
    chosen = chosen or task_of(source, config, adapter.task_type if adapter and not saved else None)
    model, found = getattr(transformers, chosen.auto_class).from_pretrained(
        base.name,
        config=config,
        dtype=dtype,
        output_loading_info=True,
        **{key: value for key, value in unused.items() if key in given},
        **base.where,
        **trust,
    )
    new = {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}
    drawn = [x for key, x in model.named_parameters(remove_duplicate=False) if key in new]
    if adapter:
        model = peft.PeftModel.from_pretrained(
            model, name, is_trainable=True, torch_device="cpu", **own.where
        )
    elif lora is not None:
        model = _with_lora(model, chosen, lora, new, own.where.get("revision"))
    places = [own, base] if adapter else [own]
    files = ((file, place.file(file)) for place in reversed(places) for file in _PROCESSOR_FILES)
    processor = {file: Path(path).read_bytes() for file, path in files if path}
    beside = _thaw_left_out(model, drawn) if adapter or lora is not None else []
    return Loaded(model.train(), chosen, new, beside, _tokenizer(places, trust), processor)


def _thaw_left_out(model: Any, drawn: list[Any]) -> list[str]:
    """A new weight may share its layer with old ones, or be tied to one that peft has copied."""
    new, found = set(map(id, drawn)), []
    for name, x in model.named_parameters(remove_duplicate=False):
        if id(x) in new and ".original_module." not in name:
            x.requires_grad_()
            found.append(name)
    return found


def _with_lora(model: Any, task: Task, lora: Any, new: set[str], revision: str | None) -> Any:
    import peft
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS

    if not isinstance(lora, dict) and (type(lora) is not int or lora < 1):
        raise TrainBridgeError(
            f'"lora" is {lora!r}. Give a rank, such as 8, or a map of LoraConfig\'s settings.'
        )
    settings: dict[str, Any] = {
        "task_type": task.adapter if model.main_input_name == "input_ids" else None,
        "target_modules": USUAL_TARGETS.get(model.config.model_type, "all-linear"),
        "fan_in_fan_out": any(type(layer).__name__ == "Conv1D" for layer in model.modules()),
        "revision": revision,
    }
    settings |= lora if isinstance(lora, dict) else {"r": lora}
    whole = [*_learning_whole(model, task, new), *(settings.get("modules_to_save") or ())]
    settings["modules_to_save"] = whole or None
    try:
        return peft.get_peft_model(model, peft.LoraConfig(**settings), revision=revision)
    except ValueError as error:
        raise TrainBridgeError(
            f'LoRA cannot adapt this model: {error} Give "lora" a map with the "target_modules" '
            "that the model has."
        ) from error


def _learning_whole(model: Any, task: Task, new: set[str]) -> list[str]:
    """Name the task's head, and the outermost layers whose weights are all new."""
    has_head = "generation" not in task.name and model.base_model is not model
    heads = [name for name, x in model.named_children() if has_head and x is not model.base_model]
    found: list[str] = []
    for name, layer in model.named_modules():
        weights = {key for key, _ in layer.named_parameters(name)}
        is_inner = any(name.startswith(f"{outer}.") for outer in found)
        if name and weights and not is_inner and (name in heads or weights <= new):
            found.append(name)
    return found


def _tokenizer(places: list[_Place], trust: dict[str, Any]) -> Any:
    """Training needs none, so a failure waits until it is used."""
    from transformers import AutoTokenizer

    for place in places:
        # Without any file, transformers would make one with an empty vocabulary.
        if any(map(place.file, _TOKENIZER_FILES)):
            try:
                return AutoTokenizer.from_pretrained(place.name, **place.where, **trust)
            except (ImportError, OSError, ValueError) as error:
                return error
    return None
