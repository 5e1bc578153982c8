"""Tiny Hugging Face models, fine-tuned from DJL, against plain PyTorch loops."""

import json
import re

import pytest
import torch
import transformers as hf
from torch import nn

from commands import ROOT, run, torchrun, with_replays
from fine_tuning import BART, Tuning, arrays_for, loss_and_output, save_source, tokenizer
from trainbridge.java_graphs.pretrained import loading, saving

CLASSIFIER, WRITER = "text-classification+distilbert+lora", "text-generation+llama+lora"
NAMES = [
    CLASSIFIER,
    "token-classification+roberta",
    "question-answering+bert",
    "text-generation+gpt2",
    WRITER,
    "text2text-generation+t5",
    "image-classification+vit",
    "image-classification+resnet+lora",
    "feature-extraction+bert",
]
MORE_NAMES = [
    "text-classification+bart",
    "text-classification+roberta+lora",
    "token-classification+bert+lora",
    "question-answering+distilbert+lora",
    "text-generation+gpt2+lora",
    "text2text-generation+bart",
    "text2text-generation+t5+lora",
    "image-classification+resnet",
    "image-classification+vit+lora",
    "feature-extraction+roberta+lora",
]


@pytest.fixture(scope="module")
def tuning(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    tuning = Tuning(folder, NAMES)
    save_source(folder / "other", "text-generation", "llama")
    (folder / "custom").mkdir()
    classes = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    config = {"model_type": "custom", "auto_map": classes}
    (folder / "custom/config.json").write_text(json.dumps(config))
    (folder / "custom/code.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    return tuning.run(1, 3, "everyday")


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("name", NAMES)
def test_each_task_trains_as_a_plain_loop_does(tuning, name, devices):
    tuning.assert_tuned(name, devices)
    assert "Passes run whole" not in tuning.errors


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_folder_opens_in_java_and_has_its_tokenizer_or_processor(tuning, name):
    model, folder = tuning.opened(name, "tuned-3").eval(), tuning.folder / name / "tuned-3"
    expected = loss_and_output(model, name, slice(None))[1].flatten().tolist()
    assert tuning.report[f"{name} outputs"] == pytest.approx(expected, abs=1e-4)
    if "image" in name:
        assert hf.AutoImageProcessor.from_pretrained(folder).size["height"] == 8
        return
    words = hf.AutoTokenizer.from_pretrained(folder)
    prompt = words("w3 w4 w5", return_tensors="pt", return_token_type_ids=False)
    assert prompt["input_ids"].tolist() == [[3, 4, 5]]
    if "generation" in name:
        new = model.generate(**prompt, max_new_tokens=5)[0, 1 if "text2text" in name else 3 :]
        text = words.decode(new, skip_special_tokens=True)
        assert text
        assert tuning.report[f"{name} text"] == (text if "text2text" in name else f" {text}")


@pytest.mark.parametrize("name", ["token-classification+roberta", "text-generation+gpt2"])
def test_accuracy_is_of_the_tokens_that_the_loss_scores(tuning, name):
    chosen = loss_and_output(tuning.trained(name), name, slice(None))[1].argmax(-1).numpy()
    labels = arrays_for(*name.split("+"))[1]["labels"]
    if "generation" in name:
        chosen, labels = chosen[:, :-1], labels[:, 1:]
    wanted = (chosen == labels)[labels != -100].mean()
    assert tuning.report[f"{name} accuracy"] == pytest.approx(wanted)
    assert wanted > 0


def test_weights_that_transformers_would_not_save_are_saved(tmp_path):
    config = hf.MarianConfig(**BART, pad_token_id=1, decoder_start_token_id=1)
    hf.MarianMTModel(config).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    loaded = loading.load(str(tmp_path), "text2text-generation", {})
    nn.init.ones_(loaded.model.model.encoder.embed_positions.weight)
    saving.save(loaded.model, loaded, tmp_path / "tuned")
    opened = hf.MarianMTModel.from_pretrained(tmp_path / "tuned")
    torch.testing.assert_close(opened.state_dict(), loaded.model.state_dict())


@pytest.mark.parametrize(
    ("name", "resized"),
    [("text-generation+gpt2", {"vocab_size": 24}), ("image-classification+vit", {"image_size": 4})],
)
def test_an_adapter_trains_and_keeps_every_weight_that_its_base_lacks(tmp_path, name, resized):
    task, kind = name.split("+")
    save_source(tmp_path / "source", task, kind)
    options = resized | {"lora": 2, "ignore_mismatched_sizes": True}
    loaded = loading.load(str(tmp_path / "source"), task, options)
    assert loaded.beside_adapter
    assert all(loaded.model.get_parameter(x).requires_grad for x in loaded.beside_adapter)
    saving.save(loaded.model, loaded, tmp_path / "tuned")
    opened = loading.load(str(tmp_path / "tuned"), task, {}).model
    x = torch.ones(1, 3, 4, 4) if kind == "vit" else torch.tensor([[3, 23]])
    torch.testing.assert_close(opened(x).logits, loaded.model(x).logits)


def test_a_load_reaches_a_new_block_and_an_open_predictor(tuning):
    wanted = pytest.approx(tuning.report["token-classification+roberta outputs"], abs=1e-5)
    assert tuning.report["followed"] == wanted
    assert tuning.report["from parameters"] == wanted
    assert tuning.error_of(WRITER, "reloaded", tuning.opened(WRITER, "resumed")) == 0
    assert tuning.report["kept"]


def test_a_trainer_thaws_no_more_than_the_program_has(tuning):
    assert tuning.report["head's elements"] == (16 + 1) * 3


def test_generating_stops_at_a_given_text(tuning):
    first, stopped = tuning.report["stopped"]
    assert stopped == first


def test_an_earlier_saves_tokenizer_does_not_mix_with_the_new(tmp_path):
    source, folder, earlier = tmp_path / "source", tmp_path / "tuned", tokenizer()
    save_source(source, "text-generation", "gpt2")
    earlier.chat_template = "{{ messages }}"
    earlier.save_pretrained(folder)
    (folder / "added_tokens.json").write_text('{"old": 20}')
    (folder / "special_tokens_map.json").write_text('{"eos_token": "w5"}')
    loaded = loading.load(str(source), "text-generation", {})
    saving.save(loaded.model, loaded, folder)
    opened = hf.AutoTokenizer.from_pretrained(folder)
    assert (opened.chat_template, opened.eos_token, len(opened)) == (None, "w2", len(tokenizer()))


def test_a_batch_of_nothing_but_padding_has_no_gradient(tuning):
    assert tuning.report["padding"] == [0, 0]


def test_batches_accumulate_by_their_tokens_and_a_run_goes_on(tuning):
    assert tuning.error_of(WRITER, "accumulated", tuning.trained(WRITER, rows=8)) < 1e-3
    for stage in ("resumed", "continued"):
        assert tuning.error_of(WRITER, stage, tuning.trained(WRITER, epochs=2)) < 1e-3
    assert 1e-4 < tuning.error_of(WRITER, "bf16", tuning.trained(WRITER)) < 0.1


def test_frozen_weights_stay_in_python_until_they_are_thawed(tuning):
    for name in (CLASSIFIER, WRITER):
        trainable, _ = tuning.opened(name, "start").get_nb_trainable_parameters()
        assert tuning.report[f"{name} elements"] == trainable
    name = "feature-extraction+bert"
    source, frozen, thawed = (tuning.opened(name, each) for each in ("source", "frozen", "thawed"))
    assert tuning.report["frozen elements"] == tuning.report["reloaded elements"] == 0
    assert tuning.report["thawed elements"] == source.num_parameters()
    torch.testing.assert_close(frozen.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert not thawed.get_input_embeddings().weight.equal(source.get_input_embeddings().weight)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("task", 'no task "summarization". Choose from text-classification, '),
        ("code", "trust_remote_code"),
        ("generate", "loaded for text-classification, and cannot generate"),
        ("inputs", "taken for input_ids, attention_mask, token_type_ids"),
        ("alone", "is alone. Start a rank for each device, with: torchrun"),
        ("folder", "holds a whole model"),
        ("part", "give the part to a Model of its own"),
        ("base", "other frozen weights"),
        ("params", "other frozen weights"),
        ("edit", "classifier.bias is frozen, so its values are in Python"),
        ("both", "both a Hugging Face model and .params files"),
        ("whole", "other parameters than the model's block"),
        ("target", "needs its target text too"),
    ],
)
def test_a_mistake_is_named(tuning, mistake, words):
    assert words in tuning.report[f"refused {mistake}"]
    assert not (tuning.folder / "ran").exists()


@pytest.mark.long
def test_other_models_train_as_plain_loops_do(tmp_path):
    tuning = Tuning(tmp_path, MORE_NAMES).run(3)
    for name in MORE_NAMES:
        tuning.assert_tuned(name, 3)
    assert "Passes run whole" not in tuning.errors


@pytest.mark.gpu
@pytest.mark.long
def test_cards_replay_its_passes_as_graphs(gpus, tmp_path):
    names = [CLASSIFIER, "text-generation+gpt2", WRITER, "text2text-generation+t5"]
    tuning = Tuning(tmp_path, names)
    options = f"-Dtrainbridge.devices={','.join(gpus(2))}", "-Dtrainbridge.graphs=true"
    tuning.java += *options, "-Depochs=4"
    tuning.run(1, launch=lambda *words, **options: with_replays(*words, **options)[0])
    for name in names:
        tuning.assert_tuned(name, 1, epochs=4)
    # On each card, two shapes of batch are replayed in each of the last two epochs.
    assert tuning.errors.count("replayed") == len(names) * 2 * 2 * 2


@pytest.mark.long
def test_the_examples_learn(tmp_path):
    tuning = Tuning(tmp_path, [WRITER])
    wide = {"hidden_size": 128, "initializer_range": 0.05}  # To learn at a pretrained one's rate.
    save_source(tmp_path / CLASSIFIER / "source", "text-classification", "distilbert", **wide)

    def example(file, name, *words):
        program, source = ROOT / "examples/hugging-face" / file, tmp_path / name / "source"
        return run(*tuning.java, program, source, *words, env=tuning.environment).stdout

    rows = (f'"w{3 + at % 2} w{5 + at % 7}",{"ab"[at % 2]}' for at in range(1500))
    (tmp_path / "csv").write_text("\n".join(["text,label", *rows]))
    printed = example("ClassifyText.java", CLASSIFIER, tmp_path / "csv", tmp_path / "classifier")
    assert float(printed.split()[-1]) > 0.9
    assert hf.AutoConfig.from_pretrained(tmp_path / "classifier").id2label == {0: "a", 1: "b"}
    (tmp_path / "text").write_text("w3 w4 w5 w6 " * 3000)
    printed = example("WriteLike.java", WRITER, tmp_path / "text", tmp_path / "adapter", "w3")
    before, after = map(float, re.findall(r"perplexity (\d+\.\d)", printed))
    assert after < before / 2


@pytest.mark.long
def test_two_ranks_share_out_the_rows(tmp_path):
    names = [CLASSIFIER, WRITER, "text2text-generation+t5"]
    tuning = Tuning(tmp_path, names)
    tuning.run(1, launch=lambda *words, **options: torchrun("--no-python", *words, **options))
    for name in names:
        tuning.assert_tuned(name, 1)
    assert "Passes run whole" not in tuning.errors


@pytest.mark.long
@pytest.mark.timeout(900)
def test_lora_on_over_two_gibibytes_needs_a_heap_of_half_of_one(tmp_path):
    tuning = Tuning(tmp_path, [WRITER])
    sizes = {"hidden_size": 2048, "intermediate_size": 92_000, "initializer_range": 0.01}
    save_source(tmp_path / WRITER / "source", "text-generation", "llama", **sizes)
    assert (tmp_path / WRITER / "source/model.safetensors").stat().st_size > 2 << 30
    tuning.java.insert(1, "-Xmx512m")
    tuning.run(1).assert_tuned(WRITER, 1)
