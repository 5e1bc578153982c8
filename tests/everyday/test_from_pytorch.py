"""The page for those who come from other trainers runs as it is written."""

import re
from pathlib import Path

import torch
from torch import nn

import trainbridge as tb
from oracle import batch, flat

PAGE = Path(__file__).parents[2] / "docs/from-pytorch.md"
PLAIN, LOOP, ACCELERATE, LIGHTNING = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)


class Model(nn.Linear):
    def forward(self, x, labels=None):
        scores = super().forward(x)
        return scores if labels is None else {"loss": nn.functional.cross_entropy(scores, labels)}


def weights_after(code, loader):
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW((model := Model(8, 4)).parameters(), 0.1)
    names = {"tb": tb, "torch": torch, "F": nn.functional, "loss_function": nn.CrossEntropyLoss()}
    names |= {"model": model, "optimizer": optimizer, "loader": loader, "validation": loader}
    exec(code, names | {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)})
    return flat(model)


def test_the_loop_gives_the_plain_one_and_the_others_train(tmp_path, monkeypatch):
    pairs = [batch(seed=seed) for seed in range(3)]
    plain = weights_after(PLAIN.replace(".cuda()", ""), pairs)
    torch.testing.assert_close(weights_after(LOOP, pairs), plain, rtol=1e-4, atol=1e-5)
    dicts = [{"x": x, "labels": y} for x, y in pairs]
    for name, code, loader in ("a", ACCELERATE, dicts), ("l", LIGHTNING, pairs):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        assert not torch.equal(weights_after(code, loader), weights_after("", loader))
        assert Path("run/best.safetensors").exists()
