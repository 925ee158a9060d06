"""The disk cache of binaries, and the faults that it must survive."""

import errno
import os
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import triton
from hand_written import ready, scale
from stand_in import stand_in

from topsc.runtime.host import private
from topsc.runtime.launch import binaries, cache
from topsc.runtime.launch.kernels import TritonKernel

KEY = "ab" * 32


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TOPSC_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache" / "kernels"


@pytest.fixture
def compiles(monkeypatch):
    seen, compile = [], triton.compile
    monkeypatch.setattr(triton, "compile", lambda source, **rest: seen.append(source.name) or compile(source, **rest))
    return seen


def run_as_a_new_process_would(plan=None):
    with stand_in():
        assert ready(plan or scale(), "triton", 8)([torch.arange(8.0)], [1.0])[0].tolist() == [*range(0, 16, 2)]


def test_nothing_is_compiled_with_a_warm_cache(compiles):
    run_as_a_new_process_would()
    run_as_a_new_process_would()
    assert compiles == ["scale"]


def test_another_signature_chip_or_triton_gets_its_own_binary(compiles, monkeypatch):
    run_as_a_new_process_would()
    run_as_a_new_process_would(scale(multiple=8))
    binaries.binary(TritonKernel.of(scale().launches[0]), binaries.chip("sm_80"))
    monkeypatch.setattr(triton, "__version__", "99.0")
    run_as_a_new_process_would()
    assert len(compiles) == cache.info().entries == 4


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-9] + b"x" + b[-9:]])
def test_a_damaged_entry_is_rebuilt(folder, compiles, damage):
    run_as_a_new_process_would()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    run_as_a_new_process_would()
    run_as_a_new_process_would()
    assert len(compiles) == 2


def test_an_entry_under_another_name_is_not_believed(folder):
    cache.write(KEY, {"cubin": b"one"})
    (folder / f"{KEY}.kernel").rename(folder / f"{'cd' * 32}.kernel")
    assert cache.read("cd" * 32) is None


def test_the_cache_is_private_and_trusts_no_entry_that_others_can_write(folder):
    cache.write(KEY, {"cubin": b"\0code"})
    (entry,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    assert cache.read(KEY) == {"cubin": b"\0code"}
    entry.chmod(0o666)
    assert cache.read(KEY) is None


@pytest.mark.parametrize("fault", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_folder_warns_once_and_the_op_runs(folder, monkeypatch, fault):
    replace = os.replace

    def failing(source, destination):
        if Path(destination).parent == folder:
            raise OSError(fault, os.strerror(fault))
        replace(source, destination)

    monkeypatch.setattr(os, "replace", failing)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run_as_a_new_process_would()
        run_as_a_new_process_would()
    assert [os.strerror(fault) in str(w.message) for w in caught if "topsc" in str(w.message)] == [True]
    assert not list(folder.iterdir())


def test_a_file_in_place_of_the_folder_is_left_alone(folder):
    folder.parent.write_text("mine")
    with pytest.warns(RuntimeWarning, match="TOPSC_CACHE_DIR"):
        run_as_a_new_process_would()
    assert (folder.parent.read_text(), cache.clear().entries) == ("mine", 0)


def test_tritons_own_cache_and_settings_are_not_touched(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    run_as_a_new_process_would()
    assert not (tmp_path / "triton").exists() and triton.knobs.cache.manager_class is None


def test_without_tritons_private_parts_its_own_cache_serves(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr(private, "find", lambda path, fallback=None: fallback)
    assert "ld.global" in binaries.binary(TritonKernel.of(scale().launches[0]), binaries.chip("sm_90")).asm["ptx"]
    assert list((tmp_path / "triton").rglob("*.cubin"))


def test_the_least_recently_used_entries_go_when_it_is_full(folder, monkeypatch):
    monkeypatch.setenv("TOPSC_CACHE_MB", "0.1")
    keys = [f"{number:064x}" for number in range(30)]
    for age, key in enumerate(keys):
        cache.write(key, {"cubin": os.urandom(10_000)})
        os.utime(folder / f"{key}.kernel", (age, age))
        assert cache.read(keys[0])
        assert cache.info().bytes <= 0.1 * 2**20
    assert cache.read(keys[-1]) and not cache.read(keys[1])


def test_clear_removes_only_topscs_files(folder):
    cache.write(KEY, {"cubin": b"code"})
    theirs = [folder / "notes.kernel", folder.parent / f"{KEY}.kernel"]
    for path in theirs:
        path.write_text("mine")
    assert (cache.clear().entries, cache.info().entries) == (1, 0)
    assert [path.read_text() for path in theirs] == ["mine", "mine"]


def python(code):
    return subprocess.Popen([sys.executable, "-c", "import os, sys\nfrom topsc.runtime.launch import cache\n" + code])


def test_a_process_killed_in_mid_write_leaves_no_entry(folder):
    dying = f"os.replace = lambda *_: os.kill(os.getpid(), 9)\ncache.write('{KEY}', {{'cubin': b'code'}})"
    assert python(dying).wait() == -9
    (partial,) = folder.iterdir()
    assert cache.read(KEY) is None and cache.info().entries == 0
    os.utime(partial, (time.time() - 7200,) * 2)
    cache.write(KEY, {"cubin": b"code"})
    assert cache.read(KEY) == {"cubin": b"code"} and not partial.exists()


def test_eight_processes_fill_one_empty_cache_without_importing_torch(folder):
    code = """
import warnings; warnings.simplefilter("error")
for number in range(200):
    key, files = f"{number % 10:064x}", {"cubin": bytes([number % 10]) * 50_000}
    cache.write(key, files)
    assert cache.read(key) == files and cache.info().entries
assert not {"torch", "triton"} & set(sys.modules)
"""
    assert [process.wait() for process in [python(code) for _ in range(8)]] == [0] * 8
    assert len(list(folder.iterdir())) == 10


@pytest.mark.slow
def test_eight_processes_compile_one_op_into_one_empty_cache(folder):
    code = f"""
import torch, topsc
sys.path.append({str(Path(__file__).parents[1] / "support")!r})
from stand_in import stand_in
with stand_in(), topsc.backend("triton"):
    assert topsc.loads("op f(x: [N]) {{ return 2 * x }}").f(torch.arange(3.0)).tolist() == [0, 2, 4]
"""
    assert [process.wait() for process in [python(code) for _ in range(8)]] == [0] * 8
    assert len(list(folder.iterdir())) == 1


@pytest.mark.interpreter
def test_eight_threads_compile_once_while_others_interpret(compiles):
    def work(number):
        x = torch.full((8,), float(number))
        return ready(scale(), ("triton", "interpret")[number % 2], 8)([x], [1.0])[0][0].item()

    with stand_in(), ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(16))) == [*range(0, 32, 2)]
    assert compiles == ["scale"]
