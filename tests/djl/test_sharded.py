"""Tiny Hugging Face models, fine-tuned from DJL on ranks that share out their weights."""

import json
import os
from functools import partial

import onnxruntime
import pytest
import torch
import transformers as hf

from commands import ROOT, torchrun
from fine_tuning import ROWS, Tuning, arrays_for, loss_and_output

WHOLE, ADAPTED = "text-generation+llama", "text-classification+llama+lora"
LAYERS = 3
JOB = partial(torchrun, "--no-python")


class Sharded(Tuning):
    program = ROOT / "tests/djl/pretrained/Sharded.java"

    def __init__(self, folder, names, **settings):
        super().__init__(folder, names, **{"num_hidden_layers": LAYERS} | settings)
        found = [self.program.parent, os.environ.get("PYTHONPATH")]
        self.environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, found)))

    def clipped(self, epochs):
        """Return a plain loop's model, and its last epoch's accuracy."""
        model, labels = self.opened(WHOLE, "start").train(), arrays_for(*WHOLE.split("+"))[1]
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        chosen, norms = torch.zeros(labels["labels"].shape), []
        for rows in epochs * [slice(10), slice(10, ROWS)]:
            optimizer.zero_grad()
            loss, logits = loss_and_output(model, WHOLE, rows)
            loss.backward()
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 2))
            optimizer.step()
            chosen[rows] = logits.argmax(-1)
        assert max(norms) > 2
        wanted = labels["labels"][:, 1:]
        return model.eval(), (chosen.numpy()[:, :-1] == wanted)[wanted != -100].mean()

    def assert_alike(self, work, tolerance):
        name, way = work.split("/")
        whole = self.opened(name, f"{way}-false")
        assert self.error_of(name, f"{way}-true", whole) < tolerance
        wanted = pytest.approx(self.report[f"{work} false"], rel=tolerance)
        assert self.report[f"{work} true"] == wanted

    def assert_used_after_one_epoch(self):
        plain, _ = self.clipped(1)
        assert self.error_of(WHOLE, "once", plain) < 1e-3
        outputs = loss_and_output(plain, WHOLE, slice(None))[1].flatten().tolist()
        assert self.report["outputs"] == pytest.approx(outputs, abs=1e-3)
        words = hf.AutoTokenizer.from_pretrained(self.folder / WHOLE / "once")
        new = plain.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=5)[0, 3:]
        assert self.report["text"] == f" {words.decode(new, skip_special_tokens=True)}" != " "


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    tuning = Sharded(tmp_path_factory.mktemp("sharded"), [WHOLE, ADAPTED])
    return tuning.run("train", "resume", "adapt", "refuse", launch=JOB)


def test_unequal_rows_that_are_accumulated_and_clipped_give_the_one_device_update(job):
    plain, accuracy = job.clipped(2)
    assert job.error_of(WHOLE, "twice", plain) < 1e-3
    loss, _ = loss_and_output(plain, WHOLE, slice(None))
    assert job.report["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert job.report["accuracy"] == pytest.approx(accuracy)
    assert accuracy > 0


def test_an_adapter_trains_on_batches_of_fewer_rows_than_ranks_too(job):
    assert job.error_of(ADAPTED, "once", job.trained(ADAPTED, rows=6)) < 1e-3


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(("file", "name"), [("whole", WHOLE), ("adapted", ADAPTED)])
def test_a_rank_holds_its_share_and_gathers_one_layer(job, file, name, rank):
    held = json.loads((job.folder / f"{file}-{rank}").read_text())
    sizes = {key: x.nbytes for key, x in job.opened(name, "start").named_parameters()}
    whole, layer = sum(sizes.values()), sum(n for key, n in sizes.items() if ".layers.0." in key)
    assert held["shards"] == pytest.approx(whole / 2, rel=0.01)
    assert held["moments"] == (held["shards"] if name == WHOLE else 0)
    outside_the_layers = whole - LAYERS * layer
    assert held["most"] - held["shards"] == pytest.approx(layer + outside_the_layers, rel=0.05)
    assert held["most"] < whole


def test_one_rank_alone_saves_predicts_and_generates_during_training(job):
    job.assert_used_after_one_epoch()


def test_a_checkpoint_and_a_run_go_on_with_their_momentum(job):
    assert job.error_of(WHOLE, "resumed", job.clipped(2)[0]) < 1e-3
    assert job.error_of(WHOLE, "thrice", job.clipped(3)[0]) < 1e-3


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("average", "leave optWeightAverage out"),
        ("optimizer", "use one of DJL's"),
        ("devices", "has several devices. Start a rank for each"),
        ("graphs", "Remove trainbridge.graphs"),
        ("layers", "must have all of the network's parameters"),
        ("penalty", "use the optimizer's weight decay"),
        ("gradient", "Clip them with optClipGradNorm"),
        ("nan", "NaN"),
        ("evaluate", "every rank must call Trainer.evaluate"),
        ("batches", "The ranks have different batches"),
    ],
)
def test_a_mistake_is_named(job, mistake, words):
    assert words in job.report[f"refused {mistake}"]


def test_the_ranks_go_on_after_a_refusal(job):
    start = job.opened(WHOLE, "start").get_input_embeddings().weight.sum().item()
    assert 1e-4 < abs(job.report["weight"] - start) < 10


@pytest.mark.long
def test_a_checkpoint_opens_on_one_device_and_on_three_ranks(tmp_path):
    tuning = Sharded(tmp_path, [WHOLE]).run("train", launch=JOB).run("resume-whole")
    tuning.run("resume", launch=partial(torchrun, "--nproc-per-node=3", "--no-python"))
    for stage, epochs in (("resumed-whole", 2), ("resumed", 2), ("thrice", 3)):
        assert tuning.error_of(WHOLE, stage, tuning.clipped(epochs)[0]) < 1e-3


@pytest.mark.long
@pytest.mark.timeout(600)
def test_other_models_and_settings_train_as_they_do_without_shards(tmp_path):
    tolerances = {
        f"{WHOLE}/thaw": 1e-3,
        f"{WHOLE}/by-hand": 1e-3,
        f"{WHOLE}/autocast": 2e-2,
        f"{WHOLE}/narrow": 2e-2,
        f"{ADAPTED}/narrow": 2e-2,
        "text-generation+gpt2/plain": 1e-3,
        "text-generation+gpt2+lora/adam": 1e-3,
        "text2text-generation+t5/plain": 1e-3,
        "text2text-generation+bart/plain": 1e-3,
        "question-answering+bert/plain": 1e-3,
        "image-classification+vit+lora/plain": 1e-3,
        "feature-extraction+bert/plain": 1e-3,
    }
    names = dict.fromkeys(["image-classification+resnet", *(x.split("/")[0] for x in tolerances)])
    tuning = Sharded(tmp_path, names, num_hidden_layers=2, attention_dropout=0.1)
    tuning.run("normalise", *tolerances, launch=JOB)
    assert "BatchNorm cannot take" in tuning.report["refused statistics"]
    for work, tolerance in tolerances.items():
        tuning.assert_alike(work, tolerance)
    assert "FSDP_Root" not in tuning.errors


@pytest.mark.long
def test_one_rank_alone_exports_during_training_and_mxnet_is_refused(tmp_path):
    tuning = Sharded(tmp_path, [WHOLE]).run("export", "mxnet", launch=JOB)
    assert "needs PyTorch" in tuning.report["refused mxnet"]
    (tmp_path / WHOLE / "start").symlink_to("source")
    wanted = loss_and_output(tuning.clipped(1)[0], WHOLE, slice(None))[1]
    inputs = arrays_for(*WHOLE.split("+"))[0]
    (served,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    assert served == pytest.approx(wanted.detach().numpy(), abs=1e-3)


@pytest.mark.gpu
@pytest.mark.long
def test_no_card_takes_the_whole_model_until_the_trainer_is_closed(gpus, tmp_path):
    if len(set(gpus(2))) < 2:
        pytest.skip("Each rank needs a card of its own")
    tuning = Sharded(tmp_path, [WHOLE], num_hidden_layers=6, intermediate_size=256)
    tuning.environment["CUDA_VISIBLE_DEVICES"] = "0,1"
    tuning.run("cards", launch=JOB).assert_used_after_one_epoch()
    assert "Close the trainer first, or use the CPU" in tuning.report["refused card"]
    whole = sum(x.nbytes for x in tuning.opened(WHOLE, "start").parameters())
    for rank in (0, 1):  # While the model was sharded and saved.
        assert whole / 2 <= int((tmp_path / f"peak-{rank}").read_text()) < 0.8 * whole
