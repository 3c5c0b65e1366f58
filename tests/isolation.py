"""A program in a process of its own, forked from one that has only imported torch and minitrain.

It saves three seconds over `helpers.python`. Use that to test a start, an exit or the environment.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path


def _run(args, folder):
    for stream in (1, 2):
        os.dup2(os.open(Path(folder, str(stream)), os.O_WRONLY | os.O_CREAT), stream)
    multiprocessing.set_start_method(None, force=True)  # for its own children
    if args[0] == "-c":
        sys.argv[:] = ["-c", *args[2:]]
        exec(args[1], {"__name__": "__main__"})
    elif args[0] == "-m":
        sys.argv[:] = args[1:]
        runpy.run_module(args[1], run_name="__main__")
    else:
        sys.argv[:] = args
        runpy.run_path(os.path.abspath(args[0]), run_name="__main__")


def isolated(*args, check=True):
    """Takes what `python` takes: a script, or -c or -m and its text, and then arguments."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["minitrain.estimate.measure"])  # --measure shares the server
    with tempfile.TemporaryDirectory() as folder:
        process = context.Process(target=_run, args=([*map(str, args)], folder))
        process.start()
        process.join(400)
        process.kill()
        stdout, stderr = (Path(folder, stream).read_text() for stream in "12")
    assert not check or process.exitcode == 0, stdout + stderr
    return subprocess.CompletedProcess(args, process.exitcode, stdout, stderr)
