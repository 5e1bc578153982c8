"""Hosting a JVM in this process, with JPype as the transport."""

import ctypes
import subprocess
import sys
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from trainbridge.devices.allocator import keep_freed_memory
from trainbridge.errors import TrainBridgeError, is_installed_by_the_jar
from trainbridge.jvm import command_line
from trainbridge.jvm.endpoint import Endpoint
from trainbridge.jvm.installation import jar_path, java_home, jvm_library

_JVM_OPTIONS = (
    "--add-opens=java.base/java.lang=ALL-UNNAMED",  # To reach JPype's shutdown hook.
    "--enable-native-access=ALL-UNNAMED",
)
_SOURCE_FILE_OPTIONS = (
    "--add-modules=ALL-DEFAULT",
    "--add-opens=jdk.compiler/com.sun.tools.javac.launcher=ALL-UNNAMED",
)
_ExitHandler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p)
_exit_handlers: list[Any] = []  # C holds no reference to them.


def launch(words: Sequence[str]) -> NoReturn:
    """Run a Java program as ``java`` would. The JVM ends the process."""
    command = command_line.parse(words)
    library = jvm_library()
    if command.target is None:
        sys.exit(subprocess.run([java_home() / "bin/java", *words]).returncode)
    keep_freed_memory()
    # An environment that the jar has made has no copy of it, so the program brings its own.
    class_path = [*command.class_path, *([] if is_installed_by_the_jar() else [str(jar_path())])]
    from_source = _SOURCE_FILE_OPTIONS if command.from_source else ()
    try:
        import jpype

        # With interrupt=True the JVM keeps its own handlers for Ctrl-C and SIGTERM.
        options = [*_JVM_OPTIONS, *from_source, *command.jvm_options]
        jpype.startJVM(str(library), *options, classpath=class_path, interrupt=True)
    except (ImportError, OSError, RuntimeError) as error:
        raise TrainBridgeError(
            f"The JVM did not start: {error}. Check its options, and that jpype1 is installed."
        ) from error
    endpoint = Endpoint()
    try:
        in_process = jpype.JClass("dev.trainbridge.internal.bridge.InProcess")
    except TypeError:
        jar_path()  # It says why the class is missing.
        raise
    try:
        transport = in_process(jpype.JProxy(in_process.Host, inst=_Host(endpoint, jpype)))
        jpype.JClass("dev.trainbridge.internal.bridge.Bridge").connect(transport)
        jpype.JClass("dev.trainbridge.internal.launch.Launcher").run(
            command.target,
            command.from_source,
            command.arguments,
            lambda: _prepare_to_exit(endpoint),
        )
    except jpype.JException as error:
        raise TrainBridgeError(str(error.getMessage())) from error
    raise AssertionError("Launcher.run ends the process")


class _Host:
    """Views Java's buffers where they lie, and copies results into buffers from Java's pool."""

    def __init__(self, endpoint: Endpoint, jpype: Any) -> None:
        self._endpoint = endpoint
        self._this_thread = threading.local()
        self._spare_thread_states = 32  # Few, because one that is held outlives its thread.
        self._message = jpype.JClass("dev.trainbridge.internal.bridge.Message")
        self._pool = jpype.JClass("dev.trainbridge.internal.bridge.Buffers")

    def serve(self, operation: Any, request: Any, buffers: Any) -> Any:
        if self._spare_thread_states > 0 and not hasattr(self._this_thread, "kept"):
            # Python builds and destroys a Java thread's state on every call, unless it is held.
            self._spare_thread_states -= 1
            self._this_thread.kept = ctypes.pythonapi.PyGILState_Ensure()
        views = [] if buffers is None else [memoryview(buffers[i]) for i in range(len(buffers))]
        status, header, arrays = self._endpoint.serve(str(operation), str(request), views)
        if status != "error" and not arrays:
            return header
        results = [self._pool.acquire(array.nbytes) for array in arrays]
        for result, array in zip(results, arrays, strict=True):
            memoryview(result).cast("B")[: array.nbytes] = array.ravel().view("uint8").data
        return self._message(status, header, results)


def _prepare_to_exit(endpoint: Endpoint) -> None:
    """Run as a shutdown hook of the JVM, beside the program's own, which may still be training."""
    sys.stdout.flush()
    sys.stderr.flush()
    libc = None if sys.platform == "win32" else ctypes.CDLL(None)
    if libc is not None and hasattr(libc, "on_exit"):
        # The JVM ends with exit(), whose handlers would destroy an engine under its busy threads.
        # The newest handler runs first, so this one leaves at once, with the same status.
        libc.on_exit(libc._exit, None)
        if endpoint.is_in_a_job:
            _exit_handlers.append(_ExitHandler(partial(_leave_job, endpoint)))
            libc.on_exit(_exit_handlers[-1], None)
    else:
        endpoint.close()
        endpoint.leave_job()


def _leave_job(endpoint: Endpoint, status: int, _: object) -> None:
    if status == 0:  # After a failure or a signal, the others must hear of it at once.
        endpoint.leave_job()
