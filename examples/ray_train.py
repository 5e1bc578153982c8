"""A Fashion-MNIST MLP on two Ray Train workers. Its arguments are the data's folder and a run's."""

import gzip
import json
import sys
from pathlib import Path

import numpy as np
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from torch import nn

import trainbridge as tb

data_folder, run_folder = (Path(argument).resolve() for argument in sys.argv[1:])


def images(part: str) -> tb.ArrayDataset:
    pixels = gzip.decompress((data_folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((data_folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    x = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 784) / np.float32(255)
    return tb.ArrayDataset(x, np.frombuffer(labels, np.uint8, offset=8), 256, shuffle=True)


def train() -> None:
    """Nothing here is particular to Ray. The trainer finds the process group that Ray has made."""
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    with tb.Trainer(model, "cross_entropy", tb.Adam(2e-3), metrics=["accuracy"], seed=0) as trainer:
        (results,) = trainer.fit(images("train"), images("t10k"), checkpoint_dir=run_folder)
        if trainer.rank == 0:
            report = results | {"ranks": trainer.world_size, "steps": trainer.steps}
            (run_folder / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    storage = RunConfig(storage_path=str(run_folder / "ray"))
    TorchTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=storage).fit()
    print((run_folder / "report.json").read_text())
