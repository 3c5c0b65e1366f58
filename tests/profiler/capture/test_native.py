import shutil
from pathlib import Path

import pytest
import torch

from minitrain.profiler.capture import native
from tests.helpers import ROOT, python

LIBRARY = next(Path(torch.__file__).parent.glob("lib/libc10.*"))


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_a_cached_build_that_does_not_load_is_made_again(monkeypatch, tmp_path):
    cached = tmp_path / "minitrain" / Path(native.cpu_allocator()._name).name
    cached.parent.mkdir()
    cached.touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert native.cpu_allocator()._name == str(cached) and cached.stat().st_size


def test_the_reader_of_cudas_counters_builds_and_survives_a_missing_device():
    counters = native.cuda_counters()  # a failure would only make steps slower, in silence
    with pytest.raises(RuntimeError, match="no counters for device 99"):
        counters(99, False)
    assert native.cuda_live_bytes(99)() == -1


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize("folder", ["conda", "a, b"])
def test_the_headers_are_found_where_the_package_only_links_to_c10(folder, monkeypatch, tmp_path):
    link = tmp_path / folder / "torch/lib" / LIBRARY.name
    link.parent.mkdir(parents=True)
    link.symlink_to(LIBRARY)
    monkeypatch.setattr(native, "_TORCH", link.parents[1])
    assert native.cuda_live_bytes(99)() == -1


@pytest.mark.usefixtures("empty_cache")
def test_a_compiler_that_fails_is_named_with_its_error_and_the_way_to_another(monkeypatch):
    monkeypatch.setenv("CXX", "c++ -std=c++1000")
    with pytest.raises(native.Unavailable, match=r"^c\+\+ failed \(.*1000.*or set CXX to one$"):
        native.cpu_allocator()


def test_it_builds_from_a_zip_file_and_with_a_blank_cxx(tmp_path):
    archive = shutil.make_archive("package", "zip", ROOT, "minitrain")
    code = f"import {native.__name__} as n; print(n.cuda_live_bytes(99)(), n.__file__)"
    printed = python("-c", code, PYTHONPATH=archive, CXX=" ", XDG_CACHE_HOME=str(tmp_path))
    assert printed.stdout.startswith(f"-1 {archive}")
