"""Carrying an objective to a trial, with nothing in it tied to one of the parent's devices."""

import importlib.machinery
import io
import sys
from typing import Any

import cloudpickle

from trainbridge.errors import TrainBridgeError


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        torch, mxnet = sys.modules.get("torch"), sys.modules.get("mxnet")
        # A parameter pickles its data, which then comes through here.
        if (
            torch
            and isinstance(value, torch.Tensor)
            and not isinstance(value, torch.nn.Parameter)
            and value.is_cuda
        ):
            return _unpack_tensor, (value.detach().cpu(), value.requires_grad)
        if mxnet and isinstance(value, mxnet.nd.NDArray) and value.context.device_type == "gpu":
            return _unpack_array, (value.as_in_context(mxnet.cpu()),)
        return super().reducer_override(value)


def pack(objective: object) -> bytes:
    # A module that was loaded from outside sys.path, as pytest does, has to travel too.
    module = sys.modules.get(getattr(objective, "__module__", None) or "__main__")
    package = module.__name__.partition(".")[0] if module else "__main__"
    by_value = package not in (
        "__main__",
        "trainbridge",
        *sys.builtin_module_names,
    ) and not importlib.machinery.PathFinder.find_spec(package)
    packed = io.BytesIO()
    try:
        if by_value:
            cloudpickle.register_pickle_by_value(module)
        _Packer(packed).dump(objective)
    except Exception as error:
        raise TrainBridgeError(
            f"The objective cannot be sent to a trial: {error}. Open files, locks and trainers "
            "inside the objective, and not outside it."
        ) from error
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return packed.getvalue()


def _unpack_tensor(tensor: Any, requires_grad: bool) -> Any:
    has_gpu = sys.modules["torch"].cuda.is_available()
    return (tensor.cuda() if has_gpu else tensor).requires_grad_(requires_grad)


def _unpack_array(array: Any) -> Any:
    mxnet = sys.modules["mxnet"]
    return array.as_in_context(mxnet.gpu()) if mxnet.context.num_gpus() else array
