"""Lose a simulated card at many moments. A process of its own, since PyTorch may abort it."""

import gc
import itertools
import re

import numpy as np
import pytest
from torch import nn

import cards
import trainbridge as tb

IDS = np.ones((8, 2), int)
GOOD = IDS, IDS[:, 0]


def bad_on(card):
    ids = IDS.copy()
    ids[2 * card] = 10
    return ids, IDS[:, 0]


def bad_id_by_hand(trainer, card):
    trainer.train_batch(*bad_on(card))
    trainer.step()


def bad_id_in_fit(trainer, card):
    trainer.fit([GOOD, bad_on(card), GOOD, GOOD], progress=False)


def before_a_step(trainer, card):
    trainer.train_batch(*GOOD)
    cards.ruin(card)
    trainer.step()


def before_a_read(trainer, card):
    cards.ruin(card)
    trainer.state_dict()


def while_fit_fetches(trainer, card):
    def batches():
        yield GOOD
        cards.ruin(card)
        yield GOOD

    trainer.fit(batches(), progress=False)


def while_fit_reports(trainer, card):
    """The step before is read and dropped, just as this step's passes begin to run."""
    record = trainer._core.record
    trainer._core.record = lambda step: (record(step), cards.ruin(card))[0]
    trainer.fit([GOOD] * 3, progress=False)


def warmed_up(**options):
    model = nn.Sequential(nn.Embedding(10, 4), nn.Flatten(), nn.Linear(8, 3))
    trainer = tb.Trainer(model, "cross_entropy", None, 4, **options)
    trainer.fit([GOOD] * 3, progress=False)
    return trainer


def close(trainer):
    with pytest.warns(RuntimeWarning, match="left on its card"):
        trainer.close()


MOMENTS = [
    bad_id_by_hand,
    bad_id_in_fit,
    before_a_step,
    before_a_read,
    while_fit_fetches,
    while_fit_reports,
]
for moment, (card, options) in itertools.product(
    MOMENTS, [(0, {"graphs": True}), (3, {"graphs": False})]
):
    cards.repair()
    trainer = warmed_up(**options)
    with pytest.raises(tb.DeviceError, match=f"gpu:{card}.*cannot use the card again"):
        moment(trainer, card)
    with pytest.raises(tb.DeviceError, match="cannot use the card again"):
        trainer.train_batch(*GOOD)
    close(trainer)
    del trainer
    gc.collect()
    # A healthy card's own thread may wait in NCCL for ever, and is then left behind.
    for report in cards.take_races():
        assert re.search(r"for ever for cuda:(\d).* from trainbridge-gpu:\1", report), report
cards.repair()
trainer = warmed_up()
cards.ruin(1)
close(trainer)
