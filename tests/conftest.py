import threading

import pytest

from kits import GPU_KITS, KITS


@pytest.fixture(
    params=[*KITS, *(pytest.param(name, marks=pytest.mark.gpu) for name in GPU_KITS)],
)
def kit(request, monkeypatch):
    """One engine on one kind of device. A test that takes it is part of the conformance suite."""
    return (KITS | GPU_KITS)[request.param](monkeypatch)


@pytest.fixture(autouse=True)
def no_device_thread_outlives_its_test():
    yield
    leaked = [t.name for t in threading.enumerate() if t.name.startswith("trainbridge-")]
    assert not leaked
