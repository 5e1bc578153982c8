"""Tiny Hugging Face models, the DJL programs that fine-tune them, and plain PyTorch loops."""

import json
import os
import sys

import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from commands import DJL_OFFLINE, ROOT, run, trainbridge

DJL = f"{ROOT}/build/djl/*:{ROOT}/djl/build/djl/extensions/*"
WORDS, ROWS, TOKENS, BATCH = 20, 13, 6, 7
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": WORDS, "initializer_range": 0.3}
BERT = TEXT | {"intermediate_size": 16, "hidden_dropout_prob": 0.0}
BERT |= {"attention_probs_dropout_prob": 0.0}
ENDS = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
BART = {"vocab_size": WORDS, "d_model": 16, "dropout": 0.0, "init_std": 0.3}
for side in ("encoder", "decoder"):
    BART |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
SETTINGS = {
    "bert": BERT,
    "roberta": BERT,
    "distilbert": TEXT
    | {
        "hidden_dim": 16,
        "dropout": 0.0,
        "attention_dropout": 0.0,
        "seq_classif_dropout": 0.0,
        "qa_dropout": 0.0,
    },
    "gpt2": TEXT | ENDS | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": TEXT | ENDS | {"intermediate_size": 16},
    "t5": SIZES
    | {
        "vocab_size": WORDS,
        "d_kv": 8,
        "d_ff": 16,
        "num_decoder_layers": 1,
        "dropout_rate": 0.0,
        "decoder_start_token_id": 0,
    },
    "bart": BART,
    "vit": SIZES | {"intermediate_size": 16, "image_size": 8, "patch_size": 4},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"},
}
CLASSES = {
    "text-classification": hf.AutoModelForSequenceClassification,
    "token-classification": hf.AutoModelForTokenClassification,
    "question-answering": hf.AutoModelForQuestionAnswering,
    "text-generation": hf.AutoModelForCausalLM,
    "text2text-generation": hf.AutoModelForSeq2SeqLM,
    "image-classification": hf.AutoModelForImageClassification,
    "feature-extraction": hf.AutoModel,
}


def tokenizer():
    # transformers needs the last to find where a text that stops generating begins.
    texts = [*(f"w{at}" for at in range(WORDS - 1)), "abcdef"]
    words = tokenizers.models.WordLevel({x: at for at, x in enumerate(texts)}, unk_token="w0")
    vocabulary = tokenizers.Tokenizer(words)
    vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="w2", pad_token="w1")


def save_source(folder, task, kind, **settings):
    """Only a model that generates has its head, and ResNet one for other labels."""
    config = hf.AutoConfig.for_model(kind, **SETTINGS[kind] | settings)
    has_head = "generation" in task or kind == "resnet"
    (CLASSES[task] if has_head else hf.AutoModel).from_config(config).save_pretrained(folder)
    (hf.ViTImageProcessor(size=8) if "image" in task else tokenizer()).save_pretrained(folder)


def arrays_for(task, kind):
    random = np.random.default_rng(0)
    lengths = random.integers(3, TOKENS + 1, (ROWS, 1))
    mask = (np.arange(TOKENS) < lengths).astype(np.int64)
    ids = np.where(mask, random.integers(3, WORDS, mask.shape), 1)
    np.put_along_axis(ids, lengths - 1, 2, 1)  # BART classifies from this end mark.
    inputs = {"input_ids": ids, "attention_mask": mask}
    if kind == "bert":
        inputs["token_type_ids"] = random.integers(2, size=mask.shape)
    if task == "image-classification":
        inputs = {"pixel_values": random.normal(size=(ROWS, 3, 8, 8)).astype(np.float32)}
    labels = {
        "token-classification": np.where(mask, ids % 3, -100),
        "text-generation": np.where(mask, ids, -100),
        "text2text-generation": np.where(mask, ids, -100)[:, 1:],
        "feature-extraction": random.normal(size=(ROWS, TOKENS, 16)).astype(np.float32),
    }.get(task, random.integers(3, size=ROWS))
    if task == "question-answering":
        ends = lengths[:, 0] - 1
        ends[0] = TOKENS + 2  # Its text was cut short.
        return inputs, {"start_positions": labels, "end_positions": ends}
    return inputs, {"labels": labels}


class Tuning:
    program = ROOT / "tests/djl/pretrained/FineTuning.java"

    def __init__(self, folder, names, **settings):
        self.folder = folder
        (folder / "names").write_text("\n".join(names))
        torch.manual_seed(0)
        for name in names:
            task, kind, *_ = name.split("+")
            save_source(folder / name / "source", task, kind, **settings)
            for file, arrays in zip(("inputs", "labels"), arrays_for(task, kind), strict=True):
                np.savez(folder / name / file, **arrays)
        self.environment = os.environ | DJL_OFFLINE | {"HF_HUB_OFFLINE": "1"}
        self.environment |= {"TRAINBRIDGE_PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": "lo"}
        self.environment["DJL_CACHE_DIR"] = str(folder / "cache")
        jars = trainbridge("classpath", "--djl", env=os.environ | {"CLASSPATH": DJL}).stdout.strip()
        self.java = ["java", "-XX:+UseSerialGC", "-Dai.djl.default_engine=Trainbridge"]
        self.java += "-cp", f"{jars}:{DJL}"

    def run(self, *words, launch=run):
        command = *self.java, self.program, self.folder, *words
        self.errors = launch(*command, env=self.environment).stderr
        self.report = json.loads((self.folder / "report.json").read_text())
        return self

    def opened(self, name, stage):
        task, folder = name.partition("+")[0], self.folder / name / stage
        options = {"num_labels": 3, "ignore_mismatched_sizes": True} if "classif" in task else {}
        if not name.endswith("+lora"):
            return CLASSES[task].from_pretrained(folder)
        base = CLASSES[task].from_pretrained(folder.with_name("source"), **options)
        return peft.PeftModel.from_pretrained(base, folder, is_trainable=True)

    def trained(self, name, epochs=1, rows=BATCH):
        model = self.opened(name, "start").train()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for first in epochs * list(range(0, ROWS, rows)):
            optimizer.zero_grad()
            loss_and_output(model, name, slice(first, first + rows))[0].backward()
            optimizer.step()
        return model.eval()

    def error_of(self, name, stage, plain):
        """Return how far a saved model is from a plain loop's, over how far that has moved."""
        state = peft.get_peft_model_state_dict if name.endswith("+lora") else nn.Module.state_dict
        found, wanted, start = (
            torch.cat([x.flatten() for x in state(model).values()])
            for model in (self.opened(name, stage), plain, self.opened(name, "start"))
        )
        return (found - wanted).norm() / (wanted - start).norm()

    def assert_tuned(self, name, devices, epochs=1):
        plain = self.trained(name, epochs)
        assert self.error_of(name, f"tuned-{devices}", plain) < 1e-3
        loss, _ = loss_and_output(plain, name, slice(None))
        assert self.report[f"{name} loss {devices}"] == pytest.approx(loss.item(), rel=1e-4)
        saved = self.opened(name, f"tuned-{devices}").eval()
        assert loss_and_output(saved, name, slice(None))[0].item() == pytest.approx(
            loss.item(), 1e-4
        )


def loss_and_output(model, name, rows):
    arrays = arrays_for(*name.split("+")[:2])
    inputs, labels = ({k: torch.tensor(x[rows]) for k, x in each.items()} for each in arrays)
    if name.startswith("feature-extraction"):
        states = model(**inputs).last_hidden_state
        return functional.mse_loss(states, labels["labels"]) / 2, states
    output = model(**inputs, **labels)
    return output[0], output[1]
