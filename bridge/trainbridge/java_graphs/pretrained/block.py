"""A Hugging Face model, called for its task. Its frozen weights stay here."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from trainbridge.devices.names import Device
from trainbridge.engines.contract.native import Run
from trainbridge.engines.contract.operations import Tensor
from trainbridge.errors import DataError, TrainBridgeError
from trainbridge.java_graphs.block_outputs import Output, Returned
from trainbridge.java_graphs.pretrained import loading, saving
from trainbridge.java_graphs.python_block import Call, PythonBlock
from trainbridge.java_graphs.reruns import Rows, sample_of
from trainbridge.values.launch import launch
from trainbridge.values.trees import Array, Tree

_TARGETS = ("decoder_input_ids", "labels")


class PretrainedBlock(PythonBlock):
    _loaded: loading.Loaded
    _uses_shards = False

    def __init__(self, source: str, arguments: Mapping[str, Any], seed: int, engine: str) -> None:
        super().__init__(source, arguments, seed, engine)
        self._reruns.has_drawn = True  # Its outputs are foreseen, so no look need ever show that.
        # The outputs, less the axes that they share with the input, once a look has shown them.
        self._tails: list[Output] = []

    @property
    def task(self) -> str:
        return self._loaded.task.name

    def marks(self) -> list[int]:
        def mark(name: str, role: str, x: Tensor) -> int:
            is_new = role == "trainable" and (self._loaded.is_adapter or name in self._loaded.new)
            if is_new or role == "statistic":
                return 0
            if ".original_module." in name:  # peft runs a copy in its place.
                return 1
            return self._checksum(sample_of(self.engine.operations, x)) + 1

        return [mark(*weight) for weight in self.function.weights()]

    def on_shards(self, function: Any) -> "PretrainedBlock":
        """Return the block as a trainer calls it. This one keeps the whole model, on the host."""
        block = copy.copy(self)
        block.function, block._uses_shards = function, True
        return block

    def foresee(self, names: Sequence[str], shapes: Sequence[list[int]]) -> list[Output] | None:
        """Return the outputs for inputs of these shapes, if they are known without a call."""
        shared = self._shared_axes(names, shapes)
        if not self._tails or shared is None:
            return None
        return [tail._replace(shape=shared + tail.shape) for tail in self._tails]

    def encode(self, text: str) -> list[int]:
        if not self.task.endswith("-generation"):
            raise TrainBridgeError(
                f"{self.source} was loaded for {self.task}, and cannot generate. Load it for "
                "text-generation or text2text-generation."
            )
        if not (ids := self._tokenizer()(text)["input_ids"]):
            raise DataError("The prompt has no token to go on from. Give it some text.")
        return list(ids)

    def decode(self, prompt: list[int], new: list[int]) -> str:
        """Some tokenizers drop the space before the first word, which the prompt needs after it."""
        text = partial(self._tokenizer().decode, skip_special_tokens=True)
        before = [] if self._base.config.is_encoder_decoder else prompt
        start, whole = str(text(before)), str(text(before + new))
        return whole.removeprefix(start) if whole.startswith(start) else str(text(new))

    def save(self, folder: Path, given: Mapping[int, Array]) -> None:
        put = partial(self.engine.bare_device(Device("cpu", 0)).put, lasts=False)
        weights = [put(given[i]) if i in given else None for i in range(len(self.weights))]
        self.function(
            weights,
            put(np.zeros(1)),
            False,
            lambda model, _: saving.save(model, self._loaded, folder),
        )

    def __call__(self, call: Call, rows: Rows, *operands: Tensor) -> Returned:
        if call.sharded and not (self._uses_shards or operands[0].is_cpu):
            raise TrainBridgeError(
                f"A trainer has sharded {self.source}, and this call would put all of it on one "
                "GPU. Close the trainer first, or use the CPU: give newPredictor Device.cpu(), and "
                "for generate make the Model on that device."
            )
        returned = super().__call__(call, rows, *operands)
        if call.run != "look":
            return returned
        # Ranks look at a training pass together. What one does alone must not spare it that look.
        if not self._tails and (call.training or launch() is None):
            self._learn_tails(call.names, operands[: len(call.names)], returned.outputs())
        # It reads its mask, but only to choose a kernel.
        return returned._replace(repeats=True)

    def _factory(self, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        def load() -> Any:
            try:
                self._loaded = loading.load(self.source, arguments["task"], arguments["options"])
            except OSError as error:
                tried = "" if Path(self.source).is_dir() else ", which is no folder,"
                raise TrainBridgeError(f"{self.source}{tried} cannot be loaded: {error}") from error
            return self._loaded.model

        loading.require_libraries()
        return load

    def _arrange(self, call: Call, inputs: Sequence[Tensor]) -> tuple[Tree, Run | None]:
        cast = self.engine.operations.cast
        named = {
            name: cast(x, "int64") if _has_indices(name, x) else x
            for name, x in zip(self._named(call.names), inputs, strict=True)
        }
        if call.generate is not None:
            return named, partial(self._generate, call.generate)
        is_meant = "token_type_ids" in call.names or self._embeds_token_types
        if not (is_meant and "token_type_ids" in self._argument_names):
            named.pop("token_type_ids", None)
        if self.task == "text2text-generation" and not named.keys() & _TARGETS:
            raise DataError(
                f"{self.source} needs its target text too. A trainer takes that from the batch's "
                "labels, if its iterateDataset has made the batch. Elsewhere add an input named "
                '"labels" or "decoder_input_ids", or call Trainbridge.generate.'
            )
        return named, self._forward

    def _named(self, names: Sequence[str]) -> list[str]:
        """Inputs that have none of the model's names take those that are left, in order."""
        order = [self._base.main_input_name, "attention_mask", "token_type_ids"]
        order = order[: 2 if self.task == "text2text-generation" else 3]
        known = {*order, *self._argument_names} - {"kwargs"}
        left = [name for name in order if name not in names]
        unnamed = sum(name not in known for name in names)
        found = [name if name in known else left and left.pop(0) for name in names]
        if not all(found) or len(set(found)) < len(found) or order[0] not in found:
            raise DataError(
                f"{self.source} was given {len(names)} inputs, {unnamed} of them with none of its "
                f"names. Those are taken for {', '.join(order)}. Name any others as it does."
            )
        return list(map(str, found))

    def _forward(self, model: Any, inputs: dict[str, Tensor]) -> Tree:
        shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        if self.task == "text2text-generation" and shift and "labels" in inputs:
            inputs.setdefault("decoder_input_ids", shift(labels=inputs.pop("labels")))
        settings = {"use_cache": False} if "use_cache" in self._argument_names else {}
        if self.task == "feature-extraction" and _needs_a_target(self._base.config, inputs):
            model = model.get_encoder()
        try:
            outputs = model(**inputs, **settings, return_dict=True)
        except ValueError as error:
            if "padding token" not in str(error):
                raise
            raise DataError(
                f"{self.source} classifies a text by its last token, and must know which are "
                'padding. Load it with the option "pad_token_id".'
            ) from error
        return {name: outputs[name] for name in self._loaded.task.outputs}

    def _generate(self, request: dict[str, Any], model: Any, inputs: dict[str, Tensor]) -> Tensor:
        """Return the new tokens of the best sequence."""
        ids = inputs["input_ids"]
        options = request["options"] | {"return_dict_in_generate": True}
        if options.get("stop_strings") or self._base.generation_config.stop_strings:
            options["tokenizer"] = self._tokenizer()
        with self.engine.seeded(request["seed"], ids):
            found = model.generate(input_ids=ids, attention_mask=ids.new_ones(ids.shape), **options)
        return found.sequences[0, 1 if self._base.config.is_encoder_decoder else ids.shape[1] :]

    def _learn_tails(
        self, names: Sequence[str], inputs: Sequence[Tensor], outputs: list[Output]
    ) -> None:
        shared = self._shared_axes(names, [list(x.shape) for x in inputs])
        if shared is not None and all(x.shape[: len(shared)] == shared for x in outputs):
            self._tails[:] = [x._replace(shape=x.shape[len(shared) :]) for x in outputs]

    def _shared_axes(self, names: Sequence[str], shapes: Sequence[list[int]]) -> list[int] | None:
        named = dict(zip(self._named(names), shapes, strict=True))
        count, main = self._loaded.task.shared_axes, self._base.main_input_name
        leading = _TARGETS if count > 1 and self._base.config.is_encoder_decoder else ()
        shape = next(named[name] for name in (*leading, main) if name in named)
        # An image's hidden states have as many places as it has patches.
        is_text = main == "input_ids" and len(shape) == 2
        return shape[:count] if is_text or (count == 1 and main != "input_ids") else None

    def _tokenizer(self) -> Any:
        tokenizer = self._loaded.tokenizer
        if tokenizer is None or isinstance(tokenizer, Exception):
            raise TrainBridgeError(
                f"{self.source} has no tokenizer that can be loaded: "
                f"{tokenizer or 'save one in its folder.'}"
            )
        return tokenizer

    @cached_property
    def _base(self) -> Any:
        model = self._loaded.model
        return model.get_base_model() if self._loaded.is_adapter else model

    @cached_property
    def _embeds_token_types(self) -> bool:
        """Tokenizers give them in any case, and GPT-2 would take them for words."""
        names = (name for name, _ in self._base.named_parameters())
        return any("token_type" in name or "seg" in name for name in names)

    @cached_property
    def _argument_names(self) -> list[str]:
        return list(inspect.signature(self._base.forward).parameters)


def _needs_a_target(config: Any, inputs: Mapping[str, Tensor]) -> bool:
    """T5's decoder cannot run on the text alone, so the features are its encoder's."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES

    encodes = config.model_type in MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
    return bool(encodes and config.is_encoder_decoder and "decoder_input_ids" not in inputs)


def _has_indices(name: str, x: Tensor) -> bool:
    """DJL's data sets often hold them as reals."""
    return name.endswith("_ids") or name == "labels" or (name.endswith("_mask") and x.ndim == 2)
