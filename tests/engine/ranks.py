"""Runs several `minitrain` commands and loops in one torchrun job, since starting ranks is slow."""

import gc
import json
import os
import sys

import torch

from minitrain.cli import main
from tests.engine import own_loops

os.environ["LEDGER_LOOKS"] = "1"
torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
for command in json.loads(sys.argv[1]):
    assert main(command) == 0
    gc.collect()
    gc.freeze()  # or each collection and census would walk all of torch again
own_loops.main()
torch.distributed.destroy_process_group()
