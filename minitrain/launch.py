"""From a config's objects to a run, in a new folder or a resumed one."""

import contextlib
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from minitrain.config import Config, differences, load_config
from minitrain.engine import parallel
from minitrain.errors import UsageError, plain
from minitrain.job import Job
from minitrain.profiler.capture.meters import meter_for
from minitrain.profiler.run.folder import RunFolder, claim, resolve_run
from minitrain.trainer import Trainer, checkpoint_files
from minitrain.trainer.hooks import MemTraceHook, TensorBoardHook
from minitrain.trainer.randomness import seed_everything
from minitrain.yaml_file import Document


def train(job: Job, resume: str | None = None) -> RunFolder:
    """Run a config, in this process or as one rank under torchrun."""
    if job.config.profiler.enabled:
        meter_for(job.device)  # now, to count what no census can find, such as DDP's buckets
    with parallel.process_group(job.device):
        return _fit(job, resume)  # whose engine must be gone before the group is


def _fit(job: Job, resume: str | None) -> RunFolder:
    config = job.config
    train_data, test_data = job.loader("train"), job.loader("test")
    assert train_data is not None
    engine = job.engine(job.model())
    hooks = job.hooks(engine)
    if parallel.rank():
        seed_everything(config.seed + parallel.rank())  # the same weights, but other dropout
    folder = _folder(config, job.document, resume)
    if not any(isinstance(hook, TensorBoardHook) for hook in hooks):
        hooks.append(TensorBoardHook(refreshrate=config.profiler.refreshrate))
    for hook in [hook for hook in hooks if isinstance(hook, MemTraceHook)]:
        hooks.remove(hook)
        if type(hook) is not MemTraceHook or hook._options:
            ignored = f"{type(hook).__name__} in trainer.hooks is ignored"
            warnings.warn(f"{ignored}: a config's settings for it go in `profiler`.", stacklevel=1)
    if config.profiler.enabled:
        hooks.append(MemTraceHook(**dict(config.profiler)))
    Trainer(engine, hooks, folder).fit(
        train_data,
        test_dataloader=test_data,
        display_progress=True,
        resume=resume and folder.path,
        **config.trainer.model_dump(exclude={"hooks"}),
    )
    return folder


def _folder(config: Config, document: Document, resume: str | None) -> RunFolder:
    outcome: Any = None
    if parallel.rank() == 0:
        try:
            log_dir = config.log_dir or f"runs/{document.path.stem}"
            if resume:
                outcome = _run_to_resume(resume, config)
            else:
                outcome = claim(log_dir, 0, parallel.world_size()).path
        except UsageError as error:
            outcome = error  # or the other ranks would wait for ever
    outcome = parallel.from_rank(0, outcome)
    if isinstance(outcome, UsageError):
        raise outcome
    folder = RunFolder(outcome, parallel.rank())
    if parallel.rank() == 0 and not resume:
        copy = folder.path / "config.yaml"  # which may be the user's own file
        with folder.writing(), contextlib.suppress(FileExistsError), copy.open("x") as file:
            file.write(document.text())
    return folder


def _run_to_resume(path: str, config: Config) -> Path:
    run = resolve_run(path)
    try:
        first, _ = load_config(run / "config.yaml")
    except UsageError:  # a run made from Python has no config
        return run
    # Starting again at step 0 voids a run's profile, which must not happen on a guess.
    guessed = run != Path(os.path.expanduser(path)) and not checkpoint_files.saved(run)
    if guessed and first.model != config.model:
        raise UsageError(
            f"The newest run in {path} is {run}, which has another model and no checkpoint. "
            "Give --resume the run's own folder."
        )
    asked = config.log_dir != first.log_dir and config.log_dir
    if asked and Path(asked).expanduser().resolve() != run.resolve():
        warnings.warn(
            f"log_dir is not used: the run goes on in {run}, and its new checkpoints replace the "
            "older ones. To branch from it, copy that folder and resume the copy.",
            stacklevel=1,
        )
    if changes := differences(first, config.model_copy(update={"log_dir": first.log_dir})):
        print(plain(f"Changed since the run began: {', '.join(changes)}."), file=sys.stderr)
    return run
