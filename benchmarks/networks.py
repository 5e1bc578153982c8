"""The workloads' PyTorch models. Weights are random, so nothing is downloaded.

None has dropout, so that every contender can be held to the same loss.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(1000, 128)
        self.layers = nn.Sequential(*_encoder_layers(4, 128, 4, 512))
        self.head = nn.Linear(128, 10)

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.head(self.layers(self.words(ids)).mean(1))
        return logits


class Bert(nn.Module):
    """An encoder with the sizes of BERT-base, which classifies from its first token."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(30522, 768), nn.Embedding(512, 768)
        self.layers = nn.Sequential(nn.LayerNorm(768), *_encoder_layers(12, 768, 12, 3072, "gelu"))
        self.head = nn.Sequential(nn.Linear(768, 768), nn.Tanh(), nn.Linear(768, 10))

    def forward(self, ids: Tensor) -> Tensor:
        tokens = self.words(ids) + self.positions.weight[: ids.shape[1]]
        logits: Tensor = self.head(self.layers(tokens)[:, 0])
        return logits


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(1000, 256)
        self.lstm = nn.LSTM(256, 512, 2, batch_first=True)
        self.head = nn.Linear(512, 10)

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(self.words(ids))[0][:, -1])
        return logits


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu_(self.branch(x) + self.shortcut(x))


class DistilBert(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoConfig, AutoModelForSequenceClassification

        super().__init__()
        off = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
        config = AutoConfig.for_model("distilbert", num_labels=3, **off)
        self.model = AutoModelForSequenceClassification.from_config(config)  # type: ignore[no-untyped-call]

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.model(ids).logits
        return logits


def network(name: str) -> nn.Module:
    torch.manual_seed(0)
    return _NETWORKS[name.removeprefix("gpu-")]()


def _encoder_layers(
    count: int, width: int, heads: int, hidden: int, activation: str = "relu"
) -> list[nn.Module]:
    return [
        nn.TransformerEncoderLayer(width, heads, hidden, 0.0, activation, batch_first=True)
        for _ in range(count)
    ]


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def _resnet50() -> nn.Module:
    layers, inputs = [_convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride, outputs = 2 if block == 0 and width > 64 else 1, 4 * width
            bottleneck = nn.Sequential(
                *(_convolution(inputs, width, 1), nn.ReLU(True)),
                *(_convolution(width, width, 3, stride), nn.ReLU(True)),
                _convolution(width, outputs, 1),
            )
            shortcut = nn.Identity() if block else _convolution(inputs, outputs, 1, stride)
            layers.append(Residual(bottleneck, shortcut))
            inputs = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))


def _resnet18() -> nn.Module:
    layers, inputs = [_convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = width // inputs
        first, second = _convolution(inputs, width, 3, stride), _convolution(width, width, 3)
        shortcut = nn.Identity() if stride == 1 else _convolution(inputs, width, 1, stride)
        layers.append(Residual(nn.Sequential(first, nn.ReLU(True), second), shortcut))
        inputs = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))


def _many_tensors() -> nn.Module:
    """Sixty blocks of four tensors each."""
    branches = (nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64)) for _ in range(60))
    return nn.Sequential(*(Residual(branch, nn.Identity()) for branch in branches))


_NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "wide": lambda: nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 2048)),
    "mlp": lambda: nn.Sequential(
        nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    ),
    "cnn": lambda: nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 5 * 5, 128), nn.ReLU(), nn.Linear(128, 10)),
    ),
    "strided": lambda: nn.Sequential(
        *(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 4 * 4, 10)),
    ),
    "resnet18": _resnet18,
    "transformer": Transformer,
    "tensors": _many_tensors,
    "launch": lambda: nn.Sequential(
        *_encoder_layers(12, 16, 2, 32), nn.Flatten(), nn.Linear(64, 4)
    ),
    "lstm": Recurrent,
    "resnet50": _resnet50,
    "bert": Bert,
    "distilbert": DistilBert,
}
