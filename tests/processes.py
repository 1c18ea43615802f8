"""New Python processes that skip the seconds of importing torch, because they are forked from a server that has it.

The server never imports tta_bench, so each process starts with empty registries. A test of what a command imports, or
of a variable that a library reads on import, needs `subprocess` instead.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from contextlib import ExitStack
from multiprocessing.connection import Connection
from multiprocessing.context import ForkServerProcess
from pathlib import Path
from types import ModuleType

multiprocessing.set_forkserver_preload(["preloaded_libraries"])


class PreloadedProcess(ForkServerProcess):
    """Inherits the caller's current environment and standard streams, as a spawned process does.

    Args:
        descriptors: The caller's file descriptors that become standard input, output and error.
    """

    def __init__(self, descriptors=(0, 1, 2), **options):
        super().__init__(**options)
        self.environment = dict(os.environ)
        self.streams = [Connection(os.dup(descriptor)) for descriptor in descriptors]

    def run(self):
        os.environ.clear()
        os.environ.update(self.environment)
        for descriptor, stream in enumerate(self.streams):
            os.dup2(stream.fileno(), descriptor)
        super().run()


def run_python(*arguments, cwd=".", standard_input=""):
    """Run `python *arguments`, assert that it succeeds, and return its standard output.

    Args:
        arguments: `-c` and code, `-m` and a module, or a script's path; then the program's own arguments.
    """
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8")) for _ in range(3)]
        files[0].write(standard_input)
        files[0].seek(0)
        descriptors = [file.fileno() for file in files]
        process = PreloadedProcess(descriptors, target=_run_program, args=(cwd, *map(str, arguments)))
        process.start()
        stack.callback(process.kill)
        process.join(timeout=600)
        for file in files:
            file.seek(0)
        _, output, errors = (file.read() for file in files)
    assert process.exitcode == 0, errors
    return output


def _run_program(cwd, first_argument, *arguments):
    os.chdir(cwd)
    sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
    sys.stdout.reconfigure(encoding="utf-8")
    if first_argument == "-m":
        sys.argv = list(arguments)
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    elif first_argument == "-c":
        sys.argv = ["-c", *arguments[1:]]
        sys.modules["__main__"] = module = ModuleType("__main__")
        exec(arguments[0], vars(module))
    else:
        sys.argv = [first_argument, *arguments]
        runpy.run_path(str(Path(first_argument).resolve()), run_name="__main__")
