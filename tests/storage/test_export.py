"""PyTorch modules as ONNX, read by ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from torch import nn

import trainbridge as tb
from kits import normal
from reference import train


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(nn.Conv2d(1, 3, 2), nn.BatchNorm2d(3), nn.Dropout())
        self.words = nn.Embedding(5, 3)

    def forward(self, image, ids):
        return self.images(image).mean((2, 3)) + self.words(ids).sum(1)


def inputs(count):
    return {"ids": np.arange(2 * count).reshape(-1, 2) % 5, "image": normal(count, count, 1, 4, 4)}


def test_an_export_takes_any_number_of_rows_and_training_goes_on(tmp_path):
    with tb.Trainer(TwoInputs(), "cross_entropy", tb.SGD(0.1), "cpu:0,cpu:1") as trainer:
        train(trainer, inputs(6), [0, 1, 2] * 2)
        trainer.export(tmp_path / "model.onnx", inputs(1))
        runtime = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        for count in (1, 7):
            (served,) = runtime.run(["output"], inputs(count))
            np.testing.assert_allclose(served, trainer.predict(inputs(count)), atol=1e-5)
        assert not train(trainer, inputs(6), [0, 1, 2] * 2).skipped


@pytest.mark.parametrize(
    "number", [lambda x: float(x.sum().numpy()), lambda x: x.shape[0] - 4, lambda x: x.shape[0] - 1]
)
def test_a_model_that_branches_on_values_or_rows_is_refused_and_leaves_no_file(tmp_path, number):
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (2 if number(x) > 0 else 3)

    with (
        tb.Trainer(Branching(4, 3), "l2") as trainer,
        pytest.raises(tb.TrainBridgeError, match="cannot be exported"),
    ):
        trainer.export(tmp_path / "model.onnx", normal(0, 2, 4))
    assert not list(tmp_path.iterdir())


def test_an_export_holds_no_path_and_no_line_of_source(tmp_path):
    class Commented(nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()  # A private remark.

    with tb.Trainer(Commented(4, 3), "l2") as trainer:
        trainer.export(tmp_path / "model.onnx", normal(0, 2, 4))
    written = (tmp_path / "model.onnx").read_bytes()
    for private in (b".py", b"private remark", b"forward", b"Commented"):
        assert private not in written
