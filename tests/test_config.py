import functools
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from minitrain.cli import main
from minitrain.config import load_config
from minitrain.job import Job
from minitrain.registry import HOOKS, Registry
from minitrain.trainer import load_weights
from tests.helpers import TOY, blobs, python, report, same_weights, train_steps, write
from tests.isolation import isolated
from tests.trainer.parts import CONFIG, ledger

PARTIAL_LOSS = functools.partial(nn.functional.cross_entropy, ignore_index=-1)
ENTROPY = "torch.nn.functional.cross_entropy"
TOKENS = "{type: RandomTokens, vocabulary: 5, length: 1e1, size: 1e4}"
MERGED = "optimizer:\n  <<: {type: AdamW, lr: 0.5}\n  lr: 0.001\n"
LLAMA = """{type: transformers.LlamaModel,
    config: {type: transformers.LlamaConfig, hidden_size: 16, num_attention_heads: 3}}"""
BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30)
)


def splits(named=False):
    return {"train": blobs(), "test": blobs()} if named else (blobs(), blobs())


def settings(text, *overrides):
    return load_config(write("c.yaml", text), overrides)[0]


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        (TOY.replace("0.001", "1e-3").replace("1.0", "1E0"), []),
        (b"\xef\xbb\xbf" + TOY.replace("\n", "\r\n").encode(), []),
        (TOY.encode("utf-16"), []),
        (TOY.replace("optimizer:\n  type: AdamW\n  lr: 0.001\n", MERGED), []),
        (TOY.replace("0.001", "5"), ["optimizer.lr=1e-3"]),
        (TOY.replace("batch_size: 8", "batch_size: 08") + "profiler:\n", []),
        (TOY.replace("{type: CrossEntropyLoss}", "CrossEntropyLoss"), ["engine.precision=FP32"]),
        (TOY + "profiler:\n  warmup:\n", ["profiler.trace=null"]),
    ],
)
def test_a_config_as_people_type_it_is_the_clean_one(text, overrides):
    assert settings(text, *overrides) == settings(TOY)
    assert settings(text, *overrides).optimizer["lr"] == 0.001


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8GiB", 2**33),
        ("8 GB", 8 * 10**9),
        ("8gb", 8 * 10**9),
        ("8589934592", 2**33),
        ("1.5 MiB", 3 * 2**19),
        ("8e9", 8 * 10**9),
    ],
)
def test_sizes(text, size):
    assert settings(TOY, f"profiler.limit={text}").profiler.limit == size


@pytest.mark.parametrize("name", ["2024_01_15", "007", "1.10", "1e-3"])
def test_a_folder_named_like_a_number_keeps_its_name(name):
    assert settings(TOY, f"log_dir={name}").log_dir == name
    config = settings(TOY.replace("0.001", f"&rate {name}") + "log_dir: *rate")
    assert (config.log_dir, config.optimizer["lr"]) == (name, float(name))


def test_an_override_leaves_an_aliased_section_alone():
    text = TOY.replace("train: {", "train: &set {").replace("  batch", "  test: *set\n  batch")
    data = settings(text, "data.test.size=8").data
    assert (data.train["size"], data.test["size"]) == (64, 8)


@pytest.mark.parametrize(
    ("text", "overrides", "words"),
    [
        (TOY + "optimizer:\n  type: SGD\n", [], ["c.yaml:15", "optimizer", "line 4"]),
        (TOY.replace("accum", "acum"), [], ["c.yaml:11", "acumulation", "gradient_accumulation?"]),
        (TOY.replace("AdamW", "AdamV"), [], ["c.yaml:5", "AdamV", "Did you mean Adam"]),
        (TOY.replace("out_features", "out_feature"), [], ["model.out_feature ", "out_features?"]),
        (TOY.replace(", out_features: 2", ""), [], ["model.out_features is required"]),
        (TOY.replace("\n  ", "\n\t"), [], ["c.yaml:5", "tab"]),
        ("", [], ["empty"]),
        ("- 1", [], ["not a mapping"]),
        (BOMB, [], ["aliases"]),
        ("a: &a [*a]", [], ["aliases"]),
        ("a: " + "[" * 5000, [], ["nested deeper"]),
        (TOY + "#" * 2**17, [], ["too large"]),
        (TOY.encode() + b"# caf\xe9", [], ["UTF-8"]),
        ("a: !!python/object/apply:os.getcwd []", [], ["c.yaml:1", "tag"]),
        (TOY.replace("optimizer", "optimiser"), [], ["optimiser", "optimizer?"]),
        (TOY, ["batch_size=4"], ["command line", "data.batch_size?"]),
        (TOY, ["data.batch_size=0"], ["data.batch_size", "greater than or equal to 1"]),
        (TOY, ["data.batch_size=yes"], ["data.batch_size", "number"]),
        (TOY, ["data.collate_fn=[1]"], ["data.collate_fn should be a dotted path"]),
        (TOY, ["profiler.limit=1,5GB"], ["profiler.limit", "not a size"]),
        (TOY, ["profiler.limit=.inf"], ["profiler.limit", "not a size"]),
        (TOY, ["profiler.trace=all"], ["profiler.trace", "list of steps"]),
        (TOY, ["engine.precision=fp8"], ["bf16"]),
        (TOY, ["optimizer.lr=-1"], ["c.yaml:4", "Invalid learning rate"]),
        (TOY, ["optimizer.lr"], ["key.path=value"]),
        (TOY, ["imports=[missing.py]"], ["missing.py does not exist"]),
        (TOY, ["model.type=nowhere.Net"], ["No module nowhere"]),
        (TOY, ["data.train.type=tests.helpers.blob"], ["blobs?"]),
        (TOY, ["data.train={type: TextDataset, path: gone.txt}"], ["gone.txt"]),
        (TOY, ["data.train.size=0"], ["data.train is empty"]),
        (TOY, [f"data.train={__name__}.splits"], ["data.train holds several"]),
        (TOY, [f"data.train={{type: {__name__}.splits, named: true}}"], ["holds several"]),
        (TOY, ["data.train={type: itertools.count}"], ["data.train", "IterableDataset"]),
        (TOY, ["trainer.hooks=[{type: AcuracyHook}]"], ["AccuracyHook?"]),
        (TOY, ["trainer.hooks=[{type: ReLU}]"], ["must be a BaseHook"]),
        (TOY, ["trainer.hooks=[{every: 2}]"], ["trainer.hooks.0.type is required"]),
        (TOY, ["engine.activation_checkpointing=[Liner]"], ["Linear?"]),
        (TOY, ["log_dir=c.yaml/run"], ["cannot create"]),
        (TOY, ["log_dir=off"], ["log_dir should be a folder", "put ./ before it"]),
        (TOY, ["--fast"], ["--fast"]),
        (TOY, ["criterion.args={reduction: sum}"], ["criterion.args is a list", "beside type"]),
        (TOY, ["optimizer.betas=(0.9, 0.99)"], ["AdamW refused", "write a list as"]),
        (TOY, [f"criterion={{type: {ENTROPY}, weight: [1, 2]}}"], ["type: torch.tensor"]),
        (TOY, ["criterion.weight=[1, 2]"], ["weight is a list", "type: torch.tensor"]),
        (TOY, ["lr_scheduler={type: StepLR, step_size: 1, by_epoch: yes}"], ["LRSchedulerHook"]),
        (TOY, [f"criterion={{type: {ENTROPY}, label_smothing: 0.1}}"], ["label_smoothing?"]),
        (TOY, ["optimizer.lr='0.1'"], ["AdamW refused", "no quotes"]),
        (TOY, ["model={type: GPT, heads: 0}"], ["GPT refused"]),
        (TOY, [f"model={LLAMA}"], ["model.config", "attention heads (3)"]),
        (TOY, ["data.train=gc.enable"], ["data.train is a NoneType, not a data set"]),
        (TOY, ["imports=[~no-such-user/a.py]"], ["a.py does not exist"]),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_config_gets_one_message_before_any_training(text, overrides, words, capsys):
    assert main(["train", write("c.yaml", text), *overrides]) == 2
    printed = capsys.readouterr()
    assert len(printed.err.splitlines()) == 1 and not printed.out
    assert [word for word in words if word not in printed.err] == []
    assert not Path("runs").exists()


OWN = """
import torch
from minitrain.engine import BaseOpHook
from minitrain.registry import DATASETS, HOOKS, MODELS, OPHOOKS
from minitrain.trainer.hooks import BaseHook

seen = []

@HOOKS.register_module
class Second(BaseHook):
    def __init__(self, word):
        self.word = word
    def before_train(self, trainer):
        seen.append(self.word)

@OPHOOKS.register_module()
class Iterations(BaseOpHook):
    def post_iter(self):
        seen.append("iteration")

@MODELS.register_module(name="Own")
def own_model(inner, broken=False):
    if broken:
        raise ValueError("a bug")
    return torch.nn.Sequential(inner)

@DATASETS.register_module
def ones():
    return [(torch.ones(8), 1)] * 32
"""


@pytest.fixture
def own_config():
    Path("project").mkdir()
    write("project/own_parts.py", OWN)
    yield [
        *("train", write("project/c.yaml", TOY), "imports=[own_parts.py]", "data.train=ones"),
        "model={type: Own, inner: {type: Linear, args: [8, 2]}}",
        "engine.ophooks=[Iterations]",
        "trainer.hooks=[{type: Second, word: b}, {type: own_parts.Second, word: a, priority: 1}]",
    ]
    HOOKS.unregister("Second")


def test_a_users_own_parts_need_only_an_import(own_config):
    assert main(own_config) == 0
    assert sys.modules["own_parts"].seen == ["a", "b", *["iteration"] * 4]
    assert len(train_steps(report("runs/c"))) == 4


def test_an_error_in_the_users_code_keeps_its_traceback(own_config):
    with pytest.raises(ValueError, match="a bug"):
        main([*own_config, "model.broken=true"])


def test_profiler_settings_given_to_the_hook_are_not_dropped_in_silence():
    hooks = "trainer.hooks=[{type: MemTraceHook, limit: 1GiB}]"
    with pytest.warns(UserWarning, match="MemTraceHook in trainer.hooks is ignored"):
        assert main(["train", write("c.yaml", TOY), hooks]) == 0


def test_a_tilde_in_a_hooks_log_dir_is_the_home_folder(tmp_path):
    hooks = "trainer.hooks=[{type: TensorBoardHook, log_dir: ~/board}]"
    command = ("-m", "minitrain", "train", write("c.yaml", TOY), hooks, "profiler.enabled=false")
    python(*command, HOME=str(tmp_path / "home"))
    assert len(list(Path("home/board").iterdir())) == 1 and not Path("~").exists()


def test_a_name_cannot_be_taken_twice():
    registry = Registry("hook")
    registry.register_module(write)
    with pytest.raises(ValueError, match="already"):
        registry.register_module(settings, name="write")


class Tempered(nn.CrossEntropyLoss):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))


def test_a_criterions_untrained_parameters_get_a_warning():
    with pytest.warns(UserWarning, match="not given the criterion's parameters"):
        assert main(["train", write("c.yaml", TOY), f"criterion={__name__}.Tempered"]) == 0


def test_a_one_cycle_that_is_too_short_is_announced(recwarn):
    command = ["train", write("c.yaml", TOY), "lr_scheduler={type: OneCycleLR, max_lr: 0.1}"]
    assert main([*command, "lr_scheduler.total_steps=4"]) == 0 and not recwarn
    with pytest.warns(UserWarning, match="after 4 of the run's 5"), pytest.raises(ValueError):
        main([*command, "lr_scheduler.total_steps=4", "trainer.max_steps=5"])


def test_an_override_adds_an_argument_to_a_bare_name():
    names = ["criterion=CrossEntropyLoss", "trainer.hooks=[AccuracyHook]"]
    config = settings(TOY, *names, "criterion.label_smoothing=0.1", "trainer.hooks.0.priority=3")
    assert config.criterion == {"type": "CrossEntropyLoss", "label_smoothing": 0.1}
    assert config.trainer.hooks == [{"type": "AccuracyHook", "priority": 3}]


def test_an_override_reaches_a_key_that_is_a_number():
    config = settings(TOY, "data.train.weights={0: 1, 1: 2}", "data.train.weights.1=9")
    assert config.data.train["weights"] == {0: 1, 1: 9}


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("optimizer.amsgrad=None", "optimizer.amsgrad is the text 'None': write null"),
        ("lr_scheduler={type: MultiStepLR, milestones: '2,4'}", "milestones .* write a list"),
        ("lr_scheduler={type: ReduceLROnPlateau, mode: max}", "training loss: use mode min"),
        ("data.test=gc.enable", "data.test returned None"),
    ],
)
def test_a_slip_that_still_trains_gets_a_warning(override, words):
    with pytest.warns(UserWarning, match=words):
        assert main(["train", write("c.yaml", TOY), override]) == 0


def test_a_loss_function_and_a_located_object_need_no_class():
    train = ["train", write("c.yaml", TOY), "trainer.hooks=[CheckpointHook]"]
    main([*train, "log_dir=module"])
    dtype = "model.dtype={type: pkgutil.resolve_name, name: torch.float32}"
    main([*train, "log_dir=function", "criterion=torch.nn.functional.cross_entropy", dtype])
    same_weights(load_weights("module"), load_weights("function"))
    main([*train, "log_dir=partial", "criterion=tests.test_config.PARTIAL_LOSS"])
    same_weights(load_weights("module"), load_weights("partial"))


def test_slips_in_a_hooks_arguments_do_not_fail_late_in_the_run(capsys):
    train = ["train", write("c.yaml", TOY), "log_dir=run"]
    assert main([*train, "trainer.hooks=[{type: CheckpointHook, every: 1, keep: 2.0}]"]) == 0
    assert len(list(Path("run/checkpoints").iterdir())) == 2
    assert main([*train, "trainer.hooks=[{type: TensorBoardHook, refreshrate: null}]"]) == 2
    assert "refreshrate must be a number" in capsys.readouterr().err
    bare = "trainer.hooks=[{type: LRSchedulerHook, lr_scheduler: ReduceLROnPlateau}]"
    assert main([*train, bare]) == 2
    assert "write {type: ReduceLROnPlateau}" in capsys.readouterr().err


def test_own_code_that_another_of_its_name_hides_gets_a_warning():
    for folder in ("old", "new"):
        Path(folder).mkdir()
        write(f"{folder}/layers.py", "class Linear: ...")
    imports = "imports=[old/layers.py, new/layers.py]"
    printed = isolated("-m", "minitrain", "train", write("c.yaml", TOY), imports).stderr
    assert f"layers is {Path('new/layers.py').resolve()}, and not {Path.cwd()}/old" in printed
    assert "Linear is the one in torch.nn.modules.linear. For your own, write layers.Lin" in printed


def labelled(label):
    return [(torch.ones(8), 1)] * 64


@pytest.mark.parametrize("label", ["12e34", "089", "1_0", "no", "0x10"])
def test_a_resume_names_the_settings_that_changed_and_no_others(label, capsys):
    data = f"data.train={{type: {__name__}.labelled, label: '{label}'}}"
    train = ["train", write("c.yaml", TOY), data, "profiler.enabled=false"]
    main([*train, "log_dir=run", "seed=3", "optimizer.lr=0.5", "data.shuffle=true"])
    main([*train, "--resume", "run"])
    changes = "seed from 3 to 0, optimizer.lr from 0.5 to 0.001."
    assert f"Changed since the run began: {changes}\n" in capsys.readouterr().err


@pytest.mark.parametrize("log_dir", ["run", "./run/", "branch"])
def test_a_resume_says_that_it_does_not_go_to_another_log_dir(log_dir, recwarn):
    train = ["train", write("c.yaml", TOY), "profiler.enabled=false"]
    main([*train, "log_dir=run"])
    main([*train, f"log_dir={log_dir}", "--resume", "run"])
    assert any("log_dir is not used" in str(w.message) for w in recwarn) == (log_dir == "branch")
    assert not Path("branch").exists()


def test_loader_workers_share_the_data_set_and_need_no_copy():
    data = ["data.train=tests.helpers.unpicklable_blobs", "data.num_workers=1"]
    assert main(["train", write("c.yaml", TOY), *data]) == 0
    assert len(train_steps(report("runs/c"))) == 4


def test_a_chain_of_streams_trains():
    stream = "{type: tests.trainer.parts.Stream, size: 16}"
    chain = f"data.train={{type: torch.utils.data.ChainDataset, datasets: [{stream}, {stream}]}}"
    assert main(["train", write("c.yaml", TOY), chain, "trainer.max_steps=null"]) == 0
    assert len(train_steps(report("runs/c"))) == 32 / 8 / 2


def flip_labels(samples):
    points, labels = torch.utils.data.default_collate(samples)
    return points, 1 - labels


def test_the_test_data_can_have_a_collate_function_of_its_own():
    train = ["train", write("c.yaml", CONFIG), f"data.collate_fn={__name__}.flip_labels"]
    train += ["data.train={type: tests.helpers.blobs}", "data.test=tests.helpers.blobs"]
    train += ["trainer.hooks=[AccuracyHook, tests.trainer.parts.Ledger]"]
    main([*train, "log_dir=same"])
    main([*train, "log_dir=own", "data.test_collate_fn=torch.utils.data.default_collate"])
    same, own = (ledger(run)["metrics"]["test"]["accuracy"] for run in ("same", "own"))
    assert same > 0.8 and own == 1 - same


class Handing(torch.optim.AdamW):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


class HandingSteps(torch.optim.lr_scheduler.StepLR):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


@pytest.mark.parametrize(
    "other",
    [
        f"criterion={{type: {ENTROPY}, label_smoothing: 0.3}}",
        f"optimizer.type={__name__}.Handing",
        f"lr_scheduler.type={__name__}.HandingSteps",
        "lr_scheduler={type: StepLR, args: [3, 0.8]}",
    ],
)
def test_another_spelling_of_a_part_trains_alike(other):
    train = ["train", write("c.yaml", CONFIG), "criterion.label_smoothing=0.3"]
    assert main([*train, "log_dir=usual"]) == main([*train, other, "log_dir=other"]) == 0
    same_weights(load_weights("usual"), load_weights("other"))


def test_a_module_is_found_behind_a_function_of_its_name():
    Path("shadowing").mkdir()
    write("shadowing/__init__.py", "from .net import net")
    write("shadowing/net.py", "from torch.nn import Linear as Net\ndef net(): ...")
    own = ["imports=[shadowing]", "model.type=shadowing.net.Net"]
    assert main(["train", write("c.yaml", TOY), *own]) == 0


def test_a_file_that_its_neighbour_has_imported_is_not_run_again():
    for folder in ("configs", "src"):
        Path(folder).mkdir()
    write("src/first_of_two.py", "import second_of_two")
    write("src/second_of_two.py", "with open('ran', 'a') as file: file.write('once')")
    imports = "imports=[../src/first_of_two.py, ../src/second_of_two.py]"
    isolated("-m", "minitrain", "train", write("configs/c.yaml", TOY), imports)
    assert Path("ran").read_text() == "once"


def summed_entropy(output, label, scale=1.0):
    return scale * nn.functional.cross_entropy(output, label, reduction="sum")


summed_entropy.reduction = "sum"
cached_blobs = functools.cache(blobs)


class Collator:
    def __call__(self, samples):
        return torch.utils.data.default_collate(samples)


@pytest.mark.parametrize(
    "other",
    [
        "criterion.scale=1.0",
        f"data.collate_fn={__name__}.Collator",
        f"data.train.type={__name__}.cached_blobs",
    ],
)
def test_an_argument_a_class_or_a_cache_changes_nothing_about_a_function(other):
    train = ["train", write("c.yaml", TOY), f"criterion={__name__}.summed_entropy"]
    train += ["optimizer.type=SGD", "engine.gradient_clipping=0", "trainer.hooks=[CheckpointHook]"]
    assert main([*train, "log_dir=usual"]) == main([*train, other, "log_dir=other"]) == 0
    same_weights(load_weights("usual"), load_weights("other"))


def test_what_a_file_of_imports_draws_follows_the_seed():
    write("draws_at_import.py", "import torch\ndrawn = torch.rand(3)")

    def drawn(seed):
        Job(*load_config(write("c.yaml", TOY), ["imports=[draws_at_import.py]", f"seed={seed}"]))
        return sys.modules.pop("draws_at_import").drawn.tolist()

    the_models = torch.rand(3, generator=torch.Generator().manual_seed(7)).tolist()
    assert drawn(7) == drawn(7) not in (drawn(8), the_models)


def test_a_file_that_is_also_imported_through_its_package_may_register_twice():
    Path("parcel").mkdir()
    write("parcel/nets.py", OWN.partition("@OPHOOKS")[0])
    write("parcel/sets.py", "import parcel.nets")
    imports = "imports=[parcel/nets.py, parcel/sets.py]"
    assert main(["train", write("c.yaml", TOY), imports]) == 0
    HOOKS.unregister("Second")


def test_a_file_that_hides_its_own_package_is_told_how_to_be_listed(capsys):
    Path("hider").mkdir()
    write("hider/layers.py", "")
    write("hider/hider.py", "import hider.layers")
    assert main(["train", write("c.yaml", TOY), "imports=[hider/hider.py]"]) == 2
    assert "List it as hider.hider." in capsys.readouterr().err


def test_a_built_in_data_sets_size_may_have_an_exponent():
    data = Job(*load_config(write("c.yaml", TOY), [f"data.train={TOKENS}"])).dataset("train")
    assert len(data) == 10_000 and data[0]["input_ids"].shape == (10,)
