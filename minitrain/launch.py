"""From a config's objects to a run, in a new folder or a resumed one."""

import contextlib
import warnings
from typing import Any

from minitrain.config import Config
from minitrain.engine import parallel
from minitrain.errors import UsageError
from minitrain.job import Job
from minitrain.profiler.capture.meters import meter_for
from minitrain.profiler.mem_profiler import claim_for_job
from minitrain.profiler.run.folder import RunFolder
from minitrain.resume import ResumeRecord, is_yet_to_begin, only_job_in, run_to_resume
from minitrain.trainer import Trainer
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
    if not any(isinstance(hook, TensorBoardHook) for hook in hooks):
        hooks.append(TensorBoardHook(refreshrate=config.profiler.refreshrate))
    for hook in [hook for hook in hooks if isinstance(hook, MemTraceHook)]:
        hooks.remove(hook)
        if type(hook) is not MemTraceHook or hook._options:
            ignored = f"{type(hook).__name__} in trainer.hooks is ignored"
            warnings.warn(f"{ignored}: a config's settings for it go in `profiler`.", stacklevel=1)
    if config.profiler.enabled:
        hooks.append(MemTraceHook(**dict(config.profiler)))
    with contextlib.ExitStack() as locks:
        folder = _folder(config, job.document, resume, locks)
        if resume:
            hooks.append(ResumeRecord(folder, job.document.text(), config.profiler.enabled))
        Trainer(engine, hooks, folder).fit(
            train_data,
            test_dataloader=test_data,
            display_progress=True,
            resume=folder.path if resume else None,
            **config.trainer.model_dump(exclude={"hooks"}),
        )
    return folder


def _folder(
    config: Config, document: Document, resume: str | None, locks: contextlib.ExitStack
) -> RunFolder:
    outcome: Any = None
    starts = False
    if parallel.rank() == 0:
        try:
            log_dir = config.log_dir or f"runs/{document.path.stem}"
            # A job that is restarted or requeued has one command for each of its tries.
            starts = not resume or is_yet_to_begin(resume, log_dir)
            outcome = claim_for_job(log_dir).path if starts else run_to_resume(str(resume), config)
            locks.enter_context(only_job_in(outcome))
        except UsageError as error:
            outcome = error  # or the other ranks would wait for ever
    outcome = parallel.from_rank(0, outcome)
    if isinstance(outcome, UsageError):
        raise outcome
    folder = RunFolder(outcome, parallel.rank())
    if starts:
        copy = folder.path / "config.yaml"  # which may be the user's own file
        with folder.writing(), contextlib.suppress(FileExistsError), copy.open("x") as file:
            file.write(document.text())
    return folder
