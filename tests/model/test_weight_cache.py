"""Repacked weights on disk."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from nereid.model.shard import Shard
from nereid.model.weights import weight_cache as cache
from nereid.model.weights.fill import WeightBuffers
from nereid.model.weights.weight_cache import CacheEntry
from support.loading import load, write_rules
from support.models import edit_json, save_tiny


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny[0], tmp_path / "model")


@pytest.fixture
def is_hit(model, folder, monkeypatch):
    """Loads with the cache, and checks that it gives what a load without it gives."""
    fills, usual = [], WeightBuffers.write_matrices
    monkeypatch.setattr(WeightBuffers, "write_matrices", lambda *a: fills.append(1) or usual(*a))

    def is_hit(**settings):
        fills.clear()
        settings = {"quantize": "int8", "weight_cache": str(folder)} | settings
        actual, was_read = load(model, **settings), not fills
        expected = load(model, **settings | {"weight_cache": "off"})
        pairs = zip(actual._buffers.buffers(), expected._buffers.buffers(), strict=True)
        assert all(one.equal(other) for one, other in pairs)
        return was_read

    return is_hit


def test_each_setting_that_shapes_the_weights_has_its_own_entry(is_hit, tmp_path, monkeypatch):
    rules = write_rules(tmp_path, {"modules": "o_proj", "precision": "full"})
    kinds = [{}, {"quantize": "int4"}, {"kernels": "reference"}, {"rules": rules}]
    kinds += [{"quantize": None}, {"quantize": None, "dtype": "bfloat16"}]
    kinds += [{"shard": Shard(rank, 4)} for rank in (1, 2)]
    assert not any(is_hit(**settings) for settings in kinds)
    assert all(is_hit(**settings) for settings in kinds)
    monkeypatch.setattr(cache, "_code", lambda: ["a later release"])
    assert not is_hit()


def test_a_rewritten_file_of_the_same_size_and_date_is_noticed(is_hit, model):
    assert [is_hit(), is_hit()] == [False, True]
    before = (path := model / "model.safetensors").stat()
    path.write_bytes(path.read_bytes()[:-400] + bytes(400))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not is_hit()


def test_a_config_that_orders_the_same_tensors_differently_is_noticed(is_hit, model):
    save_tiny(model, "deepseek_v3")
    assert not is_hit()
    edit_json(model / "config.json", rope_interleave=False)
    assert not is_hit()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[:-9],
        lambda data: bytes(len(data)),
        lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:],
    ],
)
def test_a_damaged_entry_is_made_again(is_hit, folder, spoil, caplog):
    is_hit()
    (path,) = folder.iterdir()
    path.write_bytes(spoil(path.read_bytes()))
    assert [is_hit(), is_hit()] == [False, True]
    assert "not using the cached weights" in caplog.text


def test_a_folder_that_cannot_be_written_costs_a_warning(is_hit, folder, caplog):
    folder.write_text("a file")
    assert not is_hit()
    assert f"cannot cache the weights in {folder}" in caplog.text


def test_auto_is_only_for_much_rounding(is_hit, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    is_hit(weight_cache="auto")
    monkeypatch.setattr(cache, "FEWEST_CACHED_VALUES", 1000)
    is_hit(weight_cache="auto", quantize=None)
    assert not (tmp_path / "home").exists()
    assert [is_hit(weight_cache="auto"), is_hit(weight_cache="auto")] == [False, True]
    assert len(list(tmp_path.glob("home/nereid/weights/*.weights"))) == 1


def test_an_update_leaves_the_old_weights_entry_alone(is_hit, model, folder, tmp_path):
    is_hit()
    loaded = load(model, quantize="int8", weight_cache=str(folder))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    negated = {name: -values for name, values in load_file(model / "model.safetensors").items()}
    save_file(negated, tmp_path / "new.safetensors")
    list(loaded.plan_update(str(tmp_path / "new.safetensors")))
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert is_hit()


def test_the_least_recently_used_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    entries = [CacheEntry(folder, number, [torch.zeros(250)]) for number in range(4)]
    for age, entry in enumerate(entries[:3]):
        entry.write(1)
        os.utime(entry._path, (age, age))
    for name in ("mine.weights", "0" * 64 + ".x.partial"):
        (folder / name).write_bytes(bytes(9000))
        os.utime(folder / name, (0, 0))
    entries[0].read()
    entries[3].write(1)
    assert [entry.read() for entry in entries] == [True, False, True, True]
    assert len(list(folder.iterdir())) == 4
    assert (folder / "mine.weights").exists()


def test_two_writers_at_once_leave_one_whole_entry(folder, monkeypatch):
    barrier, usual, values = threading.Barrier(2, timeout=30), cache._bytes_of, torch.rand(3, 99)

    def in_turn(chunk):
        assert not list(folder.glob("*.weights"))
        barrier.wait()
        return usual(chunk)

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(cache, "_bytes_of", in_turn)
        list(pool.map(lambda _: CacheEntry(folder, "", list(values)).write(1), range(2)))
    assert CacheEntry(folder, "", list(read := torch.zeros(3, 99))).read()
    assert read.equal(values)
    assert len(list(folder.iterdir())) == 1
