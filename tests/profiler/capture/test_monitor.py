import mmap
import os
import subprocess
import sys
import time

import psutil
import pytest

from minitrain.profiler import AsyncMemoryMonitor
from tests.helpers import MIB
from tests.isolation import isolated


def test_a_passing_peak_is_seen_by_sampling_at_the_interval():
    monitor, began = AsyncMemoryMonitor(0.02), time.monotonic()
    monitor.start()
    before = monitor.latest  # with any children that earlier tests have left
    passing = mmap.mmap(-1, 200 * MIB)  # the heap may have that much resident already
    passing[:: mmap.PAGESIZE] = b"x" * (200 * MIB // mmap.PAGESIZE)
    while monitor.latest < before + 190 * MIB and time.monotonic() < began + 20:
        time.sleep(0.02)
    passing.close()
    peak, state = monitor.finish(), monitor.state_dict()
    assert peak == max(state["mem_stats"]) > state["mem_stats"][-1] + 190 * MIB
    assert len(state["time_stamps"]) <= 3 + (time.monotonic() - began) / 0.02
    assert monitor.finish() is None


def test_child_processes_are_included():
    code = f"kept = b'x' * {200 * MIB}; print(flush=True); input()"
    monitor, pipe = AsyncMemoryMonitor(), subprocess.PIPE
    monitor.start()
    with subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe) as child:
        child.stdout.readline()
        peak = monitor.finish()
        child.communicate(b"\n")
    assert peak > psutil.Process().memory_info().rss + 190 * MIB


@pytest.mark.usefixtures("on_a_disk")
def test_a_childs_own_memory_is_told_from_a_file_that_it_maps():
    with open("file", "wb") as file:
        file.write(b"x" * 100 * MIB)
        file.flush()
        os.fsync(file.fileno())  # until then, its pages cannot be taken back
    code = "import mmap; file = open('file', 'r+b'); pages = mmap.mmap(file.fileno(), 0)"
    code += "; kept = pages[:] + pages[:]; print(flush=True); input()"
    monitor, pipe = AsyncMemoryMonitor(), subprocess.PIPE
    monitor.start()
    before = [size or 0 for size in monitor._parts()]
    with subprocess.Popen([sys.executable, "-c", code], stdin=pipe, stdout=pipe) as child:
        child.stdout.readline()
        monitor.finish()
        child.communicate(b"\n")
    gained = [after - size for after, size in zip(monitor._parts(), before, strict=True)]
    assert gained == pytest.approx([100 * MIB, 200 * MIB], abs=20 * MIB)


NO_FILES = """
import resource, subprocess, threading, time
from minitrain.profiler import AsyncMemoryMonitor

monitor = AsyncMemoryMonitor()
monitor.start()
with subprocess.Popen(["cat"], stdin=subprocess.PIPE):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    time.sleep(0.5)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    print("minitrain-memory" in [thread.name for thread in threading.enumerate()])
monitor.finish()
"""


def test_sampling_outlasts_a_lack_of_open_files():
    assert isolated("-c", NO_FILES).stdout == "True\n"
