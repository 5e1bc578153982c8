"""Tiny random models of transformers and peft, as they are, against a plain loop."""

import copy
from functools import cache

import numpy as np
import peft
import pytest
import torch
import torchmetrics
import transformers as hf
from sklearn.metrics import f1_score

import trainbridge as tb
from oracle import cpus

WORDS = 30
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
BERT = SIZES | {
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
    "initializer_range": 0.2,
}
GPT = {
    "vocab_size": WORDS,
    "n_embd": 16,
    "n_layer": 1,
    "n_head": 2,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
GPT |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
T5 = {"vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**GPT)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, initializer_range=0.2)),
    "masked": lambda: hf.BertForMaskedLM(hf.BertConfig(**BERT)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(**T5, dropout_rate=0.0, decoder_start_token_id=0)
    ),
    "classes": lambda: hf.BertForSequenceClassification(hf.BertConfig(**BERT, num_labels=3)),
    "regression": lambda: hf.BertForSequenceClassification(hf.BertConfig(**BERT, num_labels=1)),
}


@cache
def _built(kind):
    torch.manual_seed(0)
    return MODELS[kind]()


def tiny(kind):
    return copy.deepcopy(_built(kind))


def text(kind, seed, prompt=0):
    """Seven rows of unequal lengths. The first three have no label, so a shard may have none."""
    random = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, WORDS, (7, 9), generator=random)
    mask = torch.arange(9) < torch.randint(4, 10, (7, 1), generator=random)
    labels = ids.masked_fill(~mask, -100)
    labels[:3] = labels[:, :prompt] = -100
    if kind == "masked":
        labels[:, 1::3] = -100
    others = {
        "t5": labels[:, :6].contiguous(),
        "classes": ids[:, 0] % 3,
        "regression": ids[:, 0] / 9,
    }
    return {
        "input_ids": ids * mask,
        "attention_mask": mask.long(),
        "labels": others.get(kind, labels),
    }


def rows_of(batch, rows):
    return hf.BatchEncoding({name: array[rows] for name, array in batch.items()})


def flat(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def assert_trains_as_a_plain_loop(
    model, batches, devices, loss=None, cuts=(), between=lambda *_: None, **options
):
    plain, start = copy.deepcopy(model), flat(model)
    with tb.Trainer(model, loss, tb.SGD(0.1), devices, **options) as trainer:
        for step, batch in enumerate(batches):
            plain.zero_grad()
            output = plain(**batch)
            value = output.loss if loss is None else loss(output, None)
            value.backward()
            torch.optim.SGD(plain.parameters(), 0.1).step()
            assert trainer.evaluate([batch])["loss"] == pytest.approx(value.item(), 1e-5)
            for rows in np.split(np.arange(7), cuts):
                trainer.train_batch(rows_of(batch, rows), None)
            assert trainer.step().loss == pytest.approx(value.item(), 1e-5)
            for each in (plain, model):
                torch.manual_seed(step)
                between(each, step)
    assert (flat(model) - flat(plain)).norm() < 1e-4 * (flat(plain)[: len(start)] - start).norm()


@pytest.mark.parametrize(("devices", "cuts"), [(1, [2, 5]), (2, [4]), (3, [])])
@pytest.mark.parametrize("kind", MODELS)
def test_a_models_own_loss_is_weighed_by_its_real_tokens(kind, devices, cuts):
    batches = [text(kind, 0, prompt=2), text(kind, 1), text(kind, 2)]
    assert_trains_as_a_plain_loop(tiny(kind), batches, cpus(devices), cuts=cuts)


@pytest.mark.parametrize(("devices", "cuts"), [(1, [2, 5]), (2, [3]), (3, [])])
@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_so_is_a_function_that_returns_it(kind, devices, cuts):
    batches = [text(kind, seed) for seed in range(3)]
    assert_trains_as_a_plain_loop(tiny(kind), batches, cpus(devices), lambda out, _: out.loss, cuts)


@pytest.mark.parametrize("kind", ["llama", "masked", "t5", "classes"])
def test_a_function_may_add_to_it(kind):
    def loss(output, _):
        return output.loss + 0.1 * output.logits.square().mean().sqrt()

    assert_trains_as_a_plain_loop(tiny(kind), [text(kind, 0), text(kind, 1)], cpus(3), loss)


def test_a_first_batch_without_labels_does_not_settle_the_weights():
    model, batch = tiny("gpt2"), text("gpt2", 0)
    with tb.Trainer(model, None, tb.SGD(0.1), cpus(2)) as trainer:
        with pytest.raises(tb.DataError, match="Put the labels in the batch"):
            trainer.train_batch({"input_ids": batch["input_ids"]}, None)
        assert trainer.evaluate([batch])["loss"] == pytest.approx(model(**batch).loss.item(), 1e-5)


@pytest.mark.parametrize("loss", [None, lambda output, _: 2 * output.loss])
def test_a_routers_balance_keeps_the_pass_whole(loss):
    config = hf.MixtralConfig(
        **SIZES, num_key_value_heads=2, num_local_experts=4, output_router_logits=True
    )
    model = hf.MixtralForCausalLM(config)
    with pytest.warns(tb.SplitWarning, match="no sum or mean over independent rows"):
        assert_trains_as_a_plain_loop(model, [text("llama", 0)], cpus(2), loss)


@pytest.mark.parametrize("kind", ["gpt2", "masked", "t5", "classes"])
def test_dropout_and_bf16_raise_no_false_alarm(kind):
    model = tiny(kind)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.1
    with tb.Trainer(model, None, None, cpus(2), precision="bf16") as trainer:
        history = trainer.fit([text(kind, 0), text(kind, 1)], [text(kind, 2)], progress=False)
    assert np.isfinite(list(history[0].values())).all()


@pytest.mark.parametrize(("kind", "prompt"), [("gpt2", 0), ("llama", 2), ("masked", 2), ("t5", 0)])
def test_metrics_are_shifted_as_the_loss_is(kind, prompt):
    model, batch = tiny(kind), text(kind, 0, prompt)
    output, labels = model(**batch), batch["labels"]
    logits = output.logits.detach()
    if kind in ("gpt2", "llama"):
        logits, labels = logits[:, :-1], labels[:, 1:]
    logits, labels = logits[labels >= 0], labels[labels >= 0]
    expected = {
        "loss": output.loss.item(),
        "perplexity": output.loss.exp().item(),
        "Perplexity": output.loss.exp().item(),
        "accuracy": np.mean((logits.argmax(1) == labels).numpy()),
        "top9": np.mean((logits.topk(9).indices == labels[:, None]).any(1).numpy()),
        "f1": f1_score(labels, logits.argmax(1), average="macro"),
    }
    metrics = ["perplexity", torchmetrics.text.Perplexity(-100), "accuracy", "top9", "f1"]
    with tb.Trainer(model, None, None, cpus(3), metrics) as trainer:
        found = trainer.evaluate([rows_of(batch, slice(5)), rows_of(batch, slice(5, 7))])
    assert found == pytest.approx(expected, 1e-5)


def lora():
    return peft.LoraConfig(
        r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", init_lora_weights=False
    )


def switch_adapters(model, step):
    if step == 0:
        model.add_adapter("second", lora())
    model.set_adapter("default" if step == 1 else "second")


def merge_and_unmerge(model, step):
    model.merge_adapter()
    if step:
        model.unmerge_adapter()
    else:  # The adapter is now a part of the base, and another one trains on top.
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.merged_adapters.clear()


@pytest.mark.parametrize("reducer", ["auto", "copy"])
@pytest.mark.parametrize("between", [switch_adapters, merge_and_unmerge])
def test_every_device_follows_pefts_adapters(between, reducer):
    model, batches = (
        peft.get_peft_model(tiny("llama"), lora()),
        [text("llama", n) for n in range(4)],
    )
    assert_trains_as_a_plain_loop(model, batches, cpus(3), between=between, reducer=reducer)


@pytest.mark.parametrize("reducer", ["auto", "copy"])
def test_merged_and_disabled_adapters_are_evaluated_as_they_are(reducer):
    model, batch = peft.get_peft_model(tiny("llama"), lora()), text("llama", 0)
    with tb.Trainer(model, None, tb.SGD(0.1), cpus(3), reducer=reducer) as trainer:
        trainer.fit([batch], progress=False)
        adapted = model(**batch).loss.item()
        model.merge_adapter()
        assert trainer.evaluate([batch])["loss"] == pytest.approx(adapted, 1e-5)
        model.unmerge_adapter()
        with model.disable_adapter():
            base = tiny("llama")(**batch).loss.item()
            assert trainer.evaluate([batch])["loss"] == pytest.approx(base, 1e-5)
        assert trainer.evaluate([batch])["loss"] == pytest.approx(adapted, 1e-5)


def test_a_base_that_came_in_eval_mode_trains_under_peft_and_is_named_beside_a_head():
    model = peft.get_peft_model(tiny("llama").eval(), lora())
    with tb.Trainer(model, None, None, cpus(1)):
        assert all(layer.training for layer in model.modules())
    model = torch.nn.ModuleDict({"base": tiny("llama").eval(), "head": torch.nn.Linear(2, 2)})
    with pytest.warns(RuntimeWarning, match=r"^base has weights.*model.train\(\)"):
        tb.Trainer(model, None, None, cpus(1)).close()
    assert not model.base.training


def test_prompt_tuning_which_lengthens_the_labels_is_weighed_rightly():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    batches = [text("llama", 0, prompt=2), text("llama", 1), text("llama", 2)]
    assert_trains_as_a_plain_loop(peft.get_peft_model(tiny("llama"), config), batches, cpus(2))


def test_flags_and_position_ids_go_to_every_device_and_predict_takes_the_batches():
    model, batch = tiny("gpt2"), text("gpt2", 0)
    extra = {"use_cache": False, "position_ids": torch.arange(9)[None] + 2}
    wanted = model(**batch, **extra).logits.detach()
    with tb.Trainer(model, None, None, cpus(3)) as trainer:
        np.testing.assert_allclose(trainer.predict(batch | extra)["logits"], wanted, atol=1e-5)
        halves = [{**rows_of(batch, rows), **extra} for rows in (slice(3, 5), slice(5, 7))]
        found = trainer.predict(halves)
        np.testing.assert_allclose(found.logits, wanted[3:], atol=1e-5)
        assert found.loss.shape == (2,)
        del batch["labels"]
        assert trainer.predict(iter([batch, batch])).logits.shape == (14, 9, WORDS)


@pytest.mark.parametrize("devices", [1, 2])
def test_the_mean_of_its_own_loss_is_weighed_by_tokens_too(devices):
    def loss(output, _):
        return output.loss.mean()

    assert_trains_as_a_plain_loop(tiny("gpt2"), [text("gpt2", 0)], cpus(devices), loss, [4])


def test_a_multi_label_models_metrics_follow_its_own_loss():
    batch = text("classes", 0)
    batch["labels"] = (batch["input_ids"][:, :3] % 2).float()
    model = hf.BertForSequenceClassification(hf.BertConfig(**BERT, num_labels=3))
    expected = f1_score(batch["labels"], model(**batch).logits > 0, average="macro")
    with tb.Trainer(model, None, None, cpus(2), ["f1"]) as trainer:
        assert trainer.evaluate([batch])["f1"] == pytest.approx(expected)
