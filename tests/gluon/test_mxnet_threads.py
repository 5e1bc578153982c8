"""The width of MXNet's own threads."""

import os
import sys

from commands import run

CALLED_AND_THEN_TRAINED = """
import numpy as np, trainbridge as tb
mx = tb.import_mxnet()
zoo, x = mx.gluon.model_zoo.vision, np.ones((12, 3, 8, 8), "f4").cumsum(0)
for _ in range(4):  # An overrun need not crash at once.
    model = zoo.ResNetV1(zoo.BasicBlockV1, [1, 1], [8, 8, 16], classes=4, thumbnail=True)
    model.initialize()
    model(mx.nd.array(x)).asnumpy()
    with tb.Trainer(model, "cross_entropy", devices=["cpu:0"], threads=4) as trainer:
        trainer.fit([(x, np.arange(12) % 4)] * 3, progress=False)
"""


def test_a_model_that_has_run_on_fewer_threads_trains_without_a_crash():
    run(sys.executable, "-c", CALLED_AND_THEN_TRAINED, env=os.environ | {"OMP_NUM_THREADS": "1"})
