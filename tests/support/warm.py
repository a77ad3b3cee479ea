"""Child processes that start with PyTorch and its compiler imported, which saves seconds each.

They are forked from a server that has imported nothing of bnorm and has run no operator. A test
that is about the end of a process, an import of PyTorch's, or a variable that PyTorch reads as it
is imported needs a whole interpreter, from `engines.run_python`.
"""

import gc
import multiprocessing
import os
import runpy
import sys
import tempfile
import textwrap
import types
from pathlib import Path

from support import stack

TESTS = Path(__file__).parents[1]


def _context(variables):
    import torch

    # The compiler imports Triton, which reads that variable, and CUDA does not survive a fork.
    interprets = os.getenv("TRITON_INTERPRET")
    is_alike = variables.get("TRITON_INTERPRET", interprets) == interprets
    if sys.platform != "linux" or torch.cuda.is_available() or not is_alike:
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])
    return context


def _run(kind, program):
    if kind == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(textwrap.dedent(program), vars(main))


def _main(words, environment, folder):
    gc.freeze()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(TESTS)
    for descriptor, name in enumerate(("out", "errors"), 1):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_CREAT), descriptor)
    kind, program, *sys.argv[1:] = words
    stack.with_room(lambda: _run(kind, program))


def run_together(*commands, timeout=600, **variables):
    """What each command prints, all of which must succeed.

    A command has the words after `python`, from `-m` or `-c` on, and runs in `tests`.
    """
    context, environment = _context(variables), {**os.environ, **variables}
    with tempfile.TemporaryDirectory() as root:
        folders = [tempfile.mkdtemp(dir=root) for _ in commands]
        processes = [
            context.Process(target=_main, args=([*map(str, words)], environment, folder))
            for words, folder in zip(commands, folders, strict=True)
        ]
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join(timeout)
        finally:
            for process in processes:
                process.kill()
                process.join()
        printed, errors = (
            [Path(folder, name).read_text("utf-8", "replace") for folder in folders]
            for name in ("out", "errors")
        )
    statuses = [process.exitcode for process in processes]
    assert not any(statuses), "\n".join([str(statuses), *(t[-5000:] for t in printed + errors)])
    return [text.strip() for text in printed]


def run(*words, **variables):
    return run_together(words, **variables)[0]
