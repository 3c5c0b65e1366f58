"""The `minitrain` command. Each subcommand imports only what it needs."""

import argparse
import contextlib
import io
import json
import os
import select
import shlex
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from minitrain.errors import UsageError
from minitrain.printable import plain

if TYPE_CHECKING:
    from minitrain.profiler.analysis.summary import Summary

_RUN = "a run's folder, or a folder above runs (the newest is taken)"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="minitrain", description="Train, and see where the memory went.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Any, text: str, config: bool = False) -> argparse.ArgumentParser:
        own = commands.add_parser(run.__name__[1:], help=text, description=text)
        own.set_defaults(command=run)
        if config:
            own.add_argument("config", metavar="CONFIG", help="a YAML file")
            own.add_argument("overrides", metavar="key.path=value", nargs="*", default=[])
        return own

    train = command(_train, "train from a config, with the memory profiler on", config=True)
    train.add_argument("--resume", metavar="RUN", help="go on from that run's newest checkpoint")

    show = command(_show, "print a run's memory report")
    show.add_argument("run", metavar="RUN", help=_RUN)
    show.add_argument("--step", type=int, metavar="N", help="a traced step (default: the highest)")
    show.add_argument("--test", action="store_true", help="a test step, and not a train step")
    show.add_argument("--rank", type=int, metavar="N", help="a rank (default: the highest peak)")

    report = command(_report, "write a run's memory report as one page that opens offline")
    report.add_argument("run", metavar="RUN", help=_RUN)
    report.add_argument("-o", "--output", metavar="FILE.html", required=True)

    diff = command(_diff, "say what changed between two runs")
    diff.add_argument("base", metavar="BASE", help=_RUN)
    diff.add_argument("new", metavar="NEW")
    diff.add_argument(
        "--fail-above", metavar="2%|SIZE", help="exit with 1 if the peak grew by more than this"
    )

    estimate = command(_estimate, "predict the peak without allocating it", config=True)
    estimate.add_argument("--fit", metavar="SIZE", help="find the largest batch that fits in SIZE")
    estimate.add_argument(
        "--measure",
        action="store_true",
        help="check it with a few real steps, which run your hooks",
    )
    estimate.add_argument("--no-what-if", action="store_true", help="skip the table of savings")

    export = command(_export, "write a checkpoint's weights as a plain state_dict")
    export.add_argument("run", metavar="RUN", help="a run's folder, or one of its checkpoints")
    export.add_argument("-o", "--output", metavar="FILE.pt", required=True)

    for own in (show, diff, estimate):
        own.add_argument("--json", action="store_true", help="print JSON alone")
    return parser


def _resolve(path: str) -> Path:
    from minitrain.profiler.run.search import resolve_run

    run = resolve_run(path)
    if run != Path(path):
        print(plain(f"The newest run in {path} is {run}."), file=sys.stderr)
    return run


def _summary(path: str, *choice: Any) -> tuple["Summary", str]:
    from minitrain.profiler.analysis.summary import analysing, summarize
    from minitrain.profiler.run.reader import read_run

    run = _resolve(path)
    with analysing(str(run)):
        return summarize(read_run(run), *choice), str(run)


def _train(args: argparse.Namespace) -> None:
    from minitrain.config import load_config

    config, document = load_config(args.config, args.overrides)  # before torch's slow import
    from minitrain import launch
    from minitrain.job import Job
    from minitrain.profiler.views.terminal import print_summary

    folder = launch.train(Job(config, document), args.resume)
    if folder.rank:
        return
    if config.profiler.enabled:
        try:
            print_summary(*_summary(folder.shown))
        except UsageError as error:  # its disk failed, but the training itself is done
            print(error, file=sys.stderr)
    print(f"\nCharts: tensorboard --logdir {shlex.quote(folder.shown)}")


def _show(args: argparse.Namespace) -> None:
    from minitrain.profiler.views.as_json import summary_json
    from minitrain.profiler.views.terminal import print_summary

    summary, name = _summary(args.run, args.rank, args.step, "test" if args.test else "train")
    if args.json:
        print(json.dumps(summary_json(summary)))
    else:
        print_summary(summary, name)


def _report(args: argparse.Namespace) -> None:
    from minitrain.output_file import create
    from minitrain.profiler.views.dashboard.report import render_report

    page = render_report(_resolve(args.run))
    with create(args.output) as file:
        file.write(page.encode())
    print(plain(f"Wrote {args.output}"))


def _diff(args: argparse.Namespace) -> int:
    from minitrain.profiler.analysis.diff import diff_runs, need_at_failure
    from minitrain.profiler.analysis.gate import gate
    from minitrain.profiler.views.terminal import print_diff

    (base, base_name), (new, new_name) = _summary(args.base), _summary(args.new)
    changes = diff_runs(base, new)
    failure = None
    if args.fail_above is not None:
        failure = gate(changes, need_at_failure(base), new.status, args.fail_above)
    if args.json:
        print(json.dumps(changes))
    else:
        print_diff(changes, base_name, new_name)
    if failure:
        print(plain(failure), file=sys.stderr if args.json else sys.stdout)
    return 1 if failure else 0


def _estimate(args: argparse.Namespace) -> None:
    from minitrain.config import load_config
    from minitrain.sizes import parse_size

    size = None if args.fit is None else parse_size(args.fit)
    load_config(args.config, args.overrides)  # before torch's slow import
    from minitrain.estimate.answer import answer_for
    from minitrain.estimate.report import answer_json, print_answer

    with contextlib.redirect_stdout(sys.stderr):  # the user's code may print
        answer = answer_for(args.config, args.overrides, size, args.measure, not args.no_what_if)
    if args.json:
        print(json.dumps(answer_json(answer)))
    else:
        print_answer(answer)


def _export(args: argparse.Namespace) -> None:
    import torch

    from minitrain.output_file import create
    from minitrain.trainer.weights import checkpoint_at, weights_in

    checkpoint = checkpoint_at(args.run, _resolve)
    print(plain(f"Exporting {checkpoint}."), file=sys.stderr)
    weights = weights_in(checkpoint)
    with create(args.output) as file:
        torch.save(weights, file)
    print(plain(f"Wrote {args.output}"))


def _format_warning(message: Any, category: type[Warning], filename: str, *rest: Any) -> str:
    if filename.startswith(os.path.dirname(__file__) + os.sep):
        return f"minitrain: warning: {message}\n"
    return _PYTHONS_FORMAT(message, category, filename, *rest)


_PYTHONS_FORMAT = warnings.formatwarning


def _output_is_closed() -> bool:
    """As when it is piped into `head`."""
    if sys.platform == "win32":  # which has no `poll`
        return True
    poll = select.poll()
    for stream in (1, 2):
        poll.register(stream, select.POLLERR)
    return bool(poll.poll(0))


def main(argv: Sequence[str] | None = None) -> int:
    warnings.formatwarning = _format_warning  # type: ignore[assignment]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        parser = _parser()
        args, extra = parser.parse_known_args(argv)
        # argparse stops collecting overrides at the first flag.
        if extra and (not hasattr(args, "overrides") or any(w.startswith("-") for w in extra)):
            parser.error(f"unrecognized arguments: {' '.join(extra)}")
        args.overrides = [*getattr(args, "overrides", ()), *extra]
        return args.command(args) or 0
    except UsageError as error:
        print(plain(f"minitrain: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("minitrain: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        if not _output_is_closed():
            raise  # a pipe of the user's own
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
