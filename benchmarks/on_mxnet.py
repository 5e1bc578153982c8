"""One contender on MXNet. Arguments: ours|peer WORKLOAD FOLDER DEVICES THREADS."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import trainbridge as tb
from workloads import WORKLOADS, Workload, ours, play, read_batches, read_weights

mx = tb.import_mxnet()
nn = mx.gluon.nn


class EncoderLayer(nn.HybridBlock):  # type: ignore[misc,name-defined]
    def __init__(self) -> None:
        super().__init__()
        self.into, self.out, self.widen, self.narrow = (
            nn.Dense(units, flatten=False) for units in (3 * 128, 128, 512, 128)
        )
        self.first_norm, self.second_norm = nn.LayerNorm(), nn.LayerNorm()

    def hybrid_forward(self, ops: Any, x: Any) -> Any:
        query, key, value = (
            part.reshape((0, 0, 4, 32)).swapaxes(1, 2).reshape((-3, 0, 0))
            for part in self.into(x).split(3, axis=2)
        )
        weights = ops.softmax(ops.batch_dot(query, key, transpose_b=True) / 32**0.5)
        heads = ops.batch_dot(weights, value).reshape((-4, -1, 4, 0, 0))
        x = self.first_norm(x + self.out(heads.swapaxes(1, 2).reshape((0, 0, -1))))
        return self.second_norm(x + self.narrow(self.widen(x).relu()))


def layers(name: str) -> list[Any]:
    if name == "wide":
        return [nn.Dense(2048, "relu"), nn.Dense(2048)]
    if name == "mlp":
        return [nn.Dense(512, "relu"), nn.Dense(512, "relu"), nn.Dense(10)]
    if name == "cnn":
        return [
            *(nn.Conv2D(32, 3, activation="relu"), nn.MaxPool2D()),
            *(nn.Conv2D(64, 3, activation="relu"), nn.MaxPool2D()),
            *(nn.Dense(128, "relu"), nn.Dense(10)),
        ]
    mean = nn.HybridLambda(lambda _, x: x.mean(axis=1))
    return [nn.Embedding(1000, 128), *(EncoderLayer() for _ in range(4)), mean, nn.Dense(10)]


def network(name: str, folder: Path) -> Any:
    model = nn.HybridSequential()
    model.add(*layers(name))
    model.initialize()
    model(mx.nd.zeros((1, *WORKLOADS[name].row_shape)))
    parameters = list(model.collect_params().values())
    weights = read_weights(folder, [parameter.shape for parameter in parameters])
    for parameter, weight in zip(parameters, weights, strict=True):
        parameter.set_data(mx.nd.array(weight))
    model.hybridize(static_alloc=True, static_shape=True)
    return model


def by_hand(model: Any, workload: Workload, folder: Path, devices: str, _threads: int) -> None:
    places = [name.split(":") for name in devices.split(",")]
    contexts = [mx.Context(kind, int(index)) for kind, index in places]
    model.collect_params().reset_ctx(contexts)
    optimizer = "adam" if workload.adam else "sgd"
    trainer = mx.gluon.Trainer(model.collect_params(), optimizer, {"learning_rate": workload.rate})
    losses = mx.gluon.loss
    loss = losses.L2Loss() if workload.regression else losses.SoftmaxCrossEntropyLoss()
    loss.hybridize()
    batches = [[mx.nd.array(array) for array in pair] for pair in read_batches(workload, folder)]

    def shard_losses(index: int) -> list[Any]:
        xs, ys = (mx.gluon.utils.split_and_load(array, contexts) for array in batches[index])
        return [loss(model(x), y) for x, y in zip(xs, ys, strict=True)]

    def step(index: int) -> None:
        with mx.autograd.record():
            parts = shard_losses(index)
        for part in parts:
            part.backward()
        trainer.step(len(batches[index][0]))

    def mean_loss() -> float:
        return float(sum(part.mean().asscalar() for part in shard_losses(0)) / len(contexts))

    play(step, mean_loss, mx.nd.waitall)


def main(role: str, name: str, folder: str, devices: str, threads: str) -> None:
    contend = partial(ours, wait=mx.nd.waitall) if role == "ours" else by_hand
    contend(network(name, Path(folder)), WORKLOADS[name], Path(folder), devices, int(threads))


if __name__ == "__main__":
    main(*sys.argv[1:])
