"""The greeting, the engines and their devices."""

import sys
from importlib.util import find_spec

from trainbridge.devices.names import resolve
from trainbridge.devices.placement import own_ordinals
from trainbridge.errors import TrainBridgeError, is_installed_by_the_jar
from trainbridge.jvm.services.registry import Reply, Service, loaded
from trainbridge.version import __version__


class Hosts(Service):
    def hello(self, version: str) -> None:
        if version != __version__:
            raise TrainBridgeError(
                f"The trainbridge jar is version {version}, but the Python package is "
                f"{__version__}. Depend on the jar of version {__version__}, or run "
                f'"{sys.executable} -m pip install PATH" with the source folder or the wheel of '
                f"{version}."
            )

    def ping(self, handle: int | None = None) -> None:
        """Answer once the trainer of this handle, if it is one's, has ended its earlier calls."""

    def environment(self, modules: list[str]) -> Reply:
        """It has a folder only if the jar has made it, and so may add to it."""
        return {
            "lacks": not all(map(find_spec, modules)),
            "folder": sys.prefix if is_installed_by_the_jar() else None,
            "python": sys.executable,
            "minor": sys.version_info.minor,
        }

    def release(self, handle: int) -> None:
        self._held.release(handle)

    def load(self, engine: str) -> None:
        self._held.off_java(lambda: loaded(engine))

    def gpus(self, engine: str) -> Reply:
        visible = self._held.off_java(lambda: loaded(engine).visible_gpus())
        return {"own": own_ordinals(visible.count), "complaint": visible.complaint}

    def check_devices(self, engine: str, devices: list[str]) -> None:
        self._held.off_java(lambda: resolve(devices, loaded(engine).visible_gpus))
