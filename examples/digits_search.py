"""Search for a digit classifier. Its arguments are a folder and the number of trials."""

import sys
from pathlib import Path

import numpy as np
from torch import nn

import trainbridge as tb

DIGITS = Path(__file__).parent.parent / "java/src/main/resources/dev/trainbridge/demo/digits.csv.gz"
table = np.loadtxt(DIGITS, delimiter=",")
train = tb.ArrayDataset(table[:1400, :-1] / 16, table[:1400, -1], batch_size=100, shuffle=True)
validation = [(table[1400:, :-1] / 16, table[1400:, -1])]


def network(units: int) -> nn.Module:
    return nn.Sequential(nn.Linear(64, units), nn.ReLU(), nn.Linear(units, 10))


def objective(trial: tb.Trial) -> float:
    model, optimizer = network(trial.params["units"]), tb.Adam(trial.params["rate"])
    with tb.Trainer(model, "cross_entropy", optimizer, trial.devices, seed=trial.seed) as trainer:
        listeners = [tb.ReportToTrial(trial)]
        history = trainer.fit(train, validation, 8, listeners=listeners, checkpoint_dir=trial.dir)
    return min(epoch["validate_loss"] for epoch in history)


space = Path(__file__).with_name("search_space.json")
best = tb.tune(objective, space, int(sys.argv[2]), parallel=2, storage=sys.argv[1], seed=0).best
with tb.Trainer(network(best.params["units"]), "cross_entropy", metrics=["accuracy"]) as winner:
    winner.load(best.dir / "best.safetensors", weights_only=True)
    print("Validation accuracy:", winner.evaluate(validation)["accuracy"])
