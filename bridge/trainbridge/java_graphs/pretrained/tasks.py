"""The tasks that a pretrained model can be loaded for."""

from typing import Any, NamedTuple

from trainbridge.errors import TrainBridgeError


class Task(NamedTuple):
    name: str
    auto_class: str
    mapping: str  # From a type of model to the name of its class, in transformers.
    adapter: str | None  # peft's name for it.
    shared_axes: int  # How many of its input's first axes its outputs have.
    outputs: tuple[str, ...] = ("logits",)


def _task(name: str, head: str, mapping: str, *rest: Any) -> Task:
    return Task(name, f"AutoModelFor{head}", f"MODEL_FOR_{mapping}_MAPPING_NAMES", *rest)


TASKS = [
    _task("text-classification", "SequenceClassification", "SEQUENCE_CLASSIFICATION", "SEQ_CLS", 1),
    _task("token-classification", "TokenClassification", "TOKEN_CLASSIFICATION", "TOKEN_CLS", 2),
    _task(
        "question-answering",
        "QuestionAnswering",
        "QUESTION_ANSWERING",
        "QUESTION_ANS",
        2,
        ("start_logits", "end_logits"),
    ),
    _task("text-generation", "CausalLM", "CAUSAL_LM", "CAUSAL_LM", 2),
    _task("text2text-generation", "Seq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM", "SEQ_2_SEQ_LM", 2),
    _task("image-classification", "ImageClassification", "IMAGE_CLASSIFICATION", None, 1),
    Task(
        "feature-extraction",
        "AutoModel",
        "MODEL_MAPPING_NAMES",
        "FEATURE_EXTRACTION",
        2,
        ("last_hidden_state",),
    ),
]
_CHOICE = ", ".join(task.name for task in TASKS)


def task_named(name: str) -> Task:
    for task in TASKS:
        if task.name == name:
            return task
    raise TrainBridgeError(f'There is no task "{name}". Choose from {_CHOICE}.')


def task_of(source: str, config: Any, adapter: str | None) -> Task:
    """Return the one that a model, or an adapter of this type, was saved for."""
    from transformers.models.auto import modeling_auto

    for task in TASKS:
        names = getattr(modeling_auto, task.mapping).get(config.model_type, ())
        classes = {names} if isinstance(names, str) else set(names)
        if adapter == task.adapter if adapter else classes.intersection(config.architectures or ()):
            return task
    raise TrainBridgeError(
        f"{source} holds {config.architectures or 'a model'}, which does not tell its task. Name "
        f'one in the option "task": {_CHOICE}.'
    )
