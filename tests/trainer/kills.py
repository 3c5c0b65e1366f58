"""Kills ten runs at seeded moments and resumes each. Forked, so that torch is imported once."""

import gc
import multiprocessing
import random
import sys
import time
from pathlib import Path

import torch._dynamo
import torch.distributed.checkpoint

import minitrain.launch  # noqa: F401
from minitrain.cli import main
from minitrain.profiler.capture.meters import meter_for


def start(*extra):
    process = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(main([*sys.argv[1:], *extra]))
    )
    process.start()
    return process


def finished_steps(run):
    log = run / "rank-0/steps.jsonl"
    return log.read_text().count('{"step"') if log.exists() else -1


if __name__ == "__main__":
    meter_for(torch.device("cpu"))  # before the freeze, or every run would warn of it
    gc.freeze()  # or each child would walk all of torch
    start("log_dir=unbroken").join()
    for seed in range(10):
        rng, run = random.Random(seed), Path(f"killed-{seed}")
        process, step, draft = (
            start(f"log_dir={run}"),
            rng.randrange(14),
            run / "checkpoints/.saving",
        )
        while process.is_alive() and (
            finished_steps(run) < step or (seed % 2 and not draft.exists())
        ):
            time.sleep(0.0002)
        time.sleep(rng.random() * 0.004)
        process.kill()
        process.join()
        print("killed", process.exitcode, draft.exists(), flush=True)
        start("--resume", str(run)).join()
