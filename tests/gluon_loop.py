"""Comparing a trainer with a plain Gluon loop."""

import numpy as np

import trainbridge as tb
from oracle import cpus

mx = tb.import_mxnet()
nn = mx.gluon.nn
cross_entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()


def batch(seed):
    random = np.random.default_rng(seed)
    return np.float32(random.normal(1, 2, (12, 6))), np.float32(random.integers(4, size=12))


def block(forward, **attributes):
    return _with(type("Own", (mx.gluon.Block,), {"forward": forward})(), attributes)


def hybridized(forward, **attributes):
    made = _with(type("Own", (mx.gluon.HybridBlock,), {"hybrid_forward": forward})(), attributes)
    made.hybridize()
    return made


def _with(made, attributes):
    for name, value in attributes.items():
        setattr(made, name, value)
    return made


def chain(*layers):
    made = nn.HybridSequential()
    made.add(*layers)
    return made


class Waves(mx.init.Initializer):
    """It draws nothing, so deferred weights are the same on any thread."""

    def _init_weight(self, _, array):
        array[:] = np.sin(np.arange(array.size) ** 2.0).reshape(array.shape) / 2


def parameters_of(*parts):
    blocks = (part for part in parts if isinstance(part, mx.gluon.Block))
    return list({p: None for each in blocks for p in each.collect_params().values()})


def values_of(*parts):
    return np.concatenate([p.data().asnumpy().ravel() for p in parameters_of(*parts)])


def initialised(*parts):
    for parameter in parameters_of(*parts):
        parameter.initialize(default_init=Waves())
    return parts


def plain_step(model, loss, optimizer, x, y):
    array = mx.np.array if mx.npx.is_np_array() else mx.nd.array
    inputs = (array(each, dtype=each.dtype) for each in (x if isinstance(x, tuple) else [x]))
    with mx.autograd.record():
        value = loss(model(*inputs), array(y)).mean()
    value.backward()
    optimizer.step(1, ignore_stale_grad=True)
    return value.asnumpy().item()


def assert_exact(make, devices, data=batch, **options):
    """``make()`` returns a block and a loss. Return the plain loop's and the trainer's."""
    plain, own, batches = initialised(*make()), initialised(*make()), [*map(data, range(3))]
    sgd = mx.gluon.Trainer(parameters_of(*plain), "sgd", {"learning_rate": 0.05})
    wanted, found = [plain_step(*plain, sgd, *each) for each in batches], []
    with tb.Trainer(*own, tb.SGD(0.05), cpus(devices), **options) as trainer:
        for each in batches:
            trainer.train_batch(*each)
            found.append(trainer.step().loss)
    np.testing.assert_allclose(found, wanted, rtol=1e-4)
    np.testing.assert_allclose(values_of(*own), values_of(*plain), rtol=1e-4, atol=1e-5)
    return plain, own


def assert_accumulates(make, devices, noise=0):
    """``make()`` returns a block with a loss of its own. Its two batches have unlike labels."""
    (plain,), (own,) = initialised(make()), initialised(make())
    batches = [(x, x[:, 2:] - 2 * seed) for seed, (x, _) in enumerate(map(batch, range(2)))]
    sgd = mx.gluon.Trainer(parameters_of(plain), "sgd", {"learning_rate": 0.01})
    joined = tuple(map(np.concatenate, zip(*batches, strict=True)))
    wanted = plain_step(plain, lambda value, _: value, sgd, joined, joined[1])
    with tb.Trainer(own, None, tb.SGD(0.01), cpus(devices)) as trainer:
        for each in batches:
            trainer.train_batch(each, None)
        np.testing.assert_allclose(trainer.step().loss, wanted, rtol=1e-4 + noise)
    np.testing.assert_allclose(values_of(own), values_of(plain), atol=1e-5)
