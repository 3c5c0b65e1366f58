import argparse
import importlib
import os
import platform

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("KINETO_LOG_LEVEL", "6")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # so that contenders can be forked

import torch

from benchmarks import accuracy, estimate, overhead, race, scale, sizes

PARTS = {
    "untraced": overhead.untraced,
    "default-run": overhead.default_run,
    "traced": overhead.traced,
    "trainer": overhead.trainer,
    "accuracy": accuracy.main,
    "long-run": scale.long_run,
    "large-trace": scale.large_trace,
    "estimate-accuracy": estimate.accuracy,
    "estimate-7b": estimate.llama_7b,
    # Imported late: Playwright brings greenlets, which memray warns about.
    "dashboard": lambda _device: importlib.import_module("benchmarks.dashboard").main(),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(PARTS)} (default: all)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--races", type=int, default=race.most_races, help="at most, for a figure")
    after = f"after which a figure starts no more races, once it has {race.LEAST_RACES}"
    parser.add_argument("--seconds", type=float, default=race.most_seconds, help=after)
    only = "only this row, in the parts that have one for each workload; may be repeated"
    parser.add_argument("--workload", action="append", choices=sizes.ON_CPU, help=only)
    args = parser.parse_args()
    if args.races < race.LEAST_RACES:
        parser.error(f"--races must be {race.LEAST_RACES} or more, for quartiles")
    race.most_races, race.most_seconds = args.races, args.seconds
    sizes.chosen = set(args.workload or sizes.ON_CPU)
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {args.device}")
    for name in args.parts or PARTS:
        print(f"\n## {name}\n", flush=True)
        # Or what one part imports counts in the next: Lightning keeps a tensor and much memory.
        race.in_child(PARTS[name], args.device)
