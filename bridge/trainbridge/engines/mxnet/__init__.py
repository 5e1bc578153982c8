"""The MXNet engine. MXNet is imported here, before any module of the engine asks for it."""

from trainbridge.engines.mxnet.loading import load_mxnet

load_mxnet()
