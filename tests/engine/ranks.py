"""Runs several `minitrain` commands and loops in one torchrun job, since starting ranks is slow."""

import contextlib
import gc
import json
import os
import sys
import time
from pathlib import Path

import torch

from minitrain.cli import main
from minitrain.engine import parallel
from tests.engine import own_loops


def gloos_threads():
    count = 0
    for name in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # it has just ended
            count += "gloo_runloop" in (name / "comm").read_text()
    return count


os.environ["LEDGER_LOOKS"] = "1"
with parallel.process_group(torch.device(own_loops.DEVICE, int(os.environ["LOCAL_RANK"]))):
    for command in json.loads(sys.argv[1]):
        assert main(command) == 0
        gc.collect()
        gc.freeze()  # or each collection and census would walk all of torch again
    own_loops.main()
    gc.unfreeze()
    working = gloos_threads()
deadline = time.monotonic() + 10
while (left := gloos_threads()) and time.monotonic() < deadline:
    time.sleep(0.01)  # Linux lists a thread for a moment after it is joined
Path(f"threads-{os.environ['RANK']}.json").write_text(json.dumps([working, left]))
