"""Compiled kernels on disk. Whatever is wrong with the folder costs only the compile."""

import ctypes
import errno
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from bnorm.backends.vector import Module, disk_cache, jit, load
from bnorm.utilities import system
from support.engines import run_python

STEP = """
import hashlib, numpy as np, bnorm
from bnorm.backends.vector import jit
compiled, translate = [], jit.translate
jit.translate = lambda *arguments: compiled.append(1) or translate(*arguments)
x = np.random.default_rng(0).standard_normal((64, 16, 100), np.float32)
y, saved = bnorm.forward(x, training=True, activation=lambda v: v * v * {factor})
print(hashlib.sha256(bnorm.backward(y, saved).x).hexdigest(), len(compiled))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(disk_cache.VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


def compiles(description="sample", target=None):
    """Whether loading some code had to build it."""
    built = []

    def build(target):
        built.append(module := Module(target))
        with module.function("answer", 0) as b:
            b.leave(42)
        return module

    code = load(description, target or jit.widest_target(), build)
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(code.addresses["answer"])() == 42
    return bool(built)


def test_many_processes_at_once_and_a_later_one_that_compiles_nothing(folder):
    command = [sys.executable, "-c", STEP.format(factor="v")]
    together = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    (digest,) = {process.communicate(timeout=200)[0].split()[0] for process in together}
    assert run_python(STEP.format(factor="v")) == f"{digest} 0"
    assert {path.suffix for path in folder.iterdir()} == {".kernel"}
    # Another activation is other code, although it has no name to tell it by.
    other, compiled = run_python(STEP.format(factor="v * v")).split()
    assert other != digest
    assert int(compiled) > 0


def test_the_key_has_the_target_the_compiler_and_the_source(folder, monkeypatch):
    assert [compiles(), compiles(), compiles("other")] == [True, False, True]
    assert compiles(target=replace(jit.widest_target(), cpu="generic"))
    assert compiles(target=replace(jit.widest_target(), features=frozenset({"sse"})))
    monkeypatch.setattr(jit.llvmlite, "__version__", "0.1")
    assert compiles()
    monkeypatch.setattr(disk_cache, "_SOURCE", b"of another release")
    assert compiles()


DAMAGE = {
    "empty": lambda path, other: path.write_bytes(b""),
    "cut": lambda path, other: path.write_bytes(path.read_bytes()[:-9]),
    "one bit": lambda path, other: path.write_bytes(path.read_bytes()[:-1] + b"\x01"),
    "another entry's": lambda path, other: path.write_bytes(other.read_bytes()),
    "a link": lambda path, other: (path.rename(other), path.symlink_to(other)),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_replaced(folder, damage):
    compiles("other")
    (other,) = folder.iterdir()
    compiles()
    (path,) = set(folder.iterdir()) - {other}
    damage(path, other)
    assert [compiles(), compiles()] == [True, False]


def test_another_users_entry_is_not_run(folder, monkeypatch):
    compiles()
    monkeypatch.setattr(system, "is_own_file", lambda status: False)
    assert compiles()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS], ids=errno.errorcode.get)
def test_a_full_or_read_only_disk(folder, monkeypatch, code):
    def fail(path, content, write=Path.write_bytes):
        write(path, content[:10])
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", fail)
    assert [compiles(), compiles()] == [True, True]
    assert not [*folder.iterdir()]


def test_a_file_in_the_place_of_the_folder(folder):
    folder.write_text("mine")
    assert [compiles(), compiles()] == [True, True]
    assert folder.read_text() == "mine"


@pytest.mark.parametrize("setting", ["off", "OFF", "0"])
def test_it_can_be_turned_off(setting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(disk_cache.VARIABLE, setting)
    assert [compiles(), compiles()] == [True, True]
    assert not [*tmp_path.iterdir()]


def test_the_entries_used_longest_ago_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 3500)
    monkeypatch.setattr(disk_cache, "WRITES_BETWEEN_TRIMS", 1)
    for age, key in enumerate("cba", 1):
        disk_cache.write(key, bytes(1000))
        os.utime(folder / f"{disk_cache._name(key)}.kernel", (1000 - age,) * 2)
    (folder / "notes.kernel").write_bytes(bytes(9000))
    disk_cache.read("a")
    disk_cache.write("d", bytes(1000))
    assert [key for key in "abcd" if disk_cache.read(key)] == ["a", "c", "d"]
    assert (folder / "notes.kernel").exists()
