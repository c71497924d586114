import os
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from runtime.programs import program

import kpad
from kpad.runtime import cache, snapshots
from kpad.runtime.artifact import Artifact, write_artifact


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KPAD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def build():
    return Mock(side_effect=lambda: program("scalar"))


def test_racing_callers_build_once(build):
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(lambda _: cache.cached("a", build).path, range(4)))
    assert (len(paths), build.call_count) == (1, 1)


def test_a_changed_data_file_builds_again(build, tmp_path):
    data = tmp_path / "weights.bin"
    for contents, builds in [(b"1", 1), (None, 1), (b"22", 2), (None, 2)]:
        if contents:
            data.write_bytes(contents)
        cache.cached("a", build, lambda: [data])
        assert build.call_count == builds


def test_a_damaged_entry_builds_again(build):
    cache.cached("a", build).path.write_bytes(b"junk")
    assert cache.cached("a", build).signature.entry == "scalar"
    assert build.call_count == 2


def damage_a_weight(path):
    contents = bytearray(path.read_bytes())
    contents[contents.index(max(Artifact(path).weight_bytes.values(), key=len).tobytes())] ^= 1
    path.write_bytes(contents)


def test_an_entry_with_a_damaged_weight_builds_again():
    build = Mock(side_effect=lambda: program("lookup"))
    damage_a_weight(cache.cached("a", build).path)
    cache.cached("a", build)
    assert build.call_count == 2


def test_a_large_file_is_checked_again_only_after_a_change(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_ALWAYS_CHECKED", 0)
    monkeypatch.setattr(snapshots, "_LEAST_SHARED", 0)
    monkeypatch.setattr(cache, "Artifact", opened := Mock(wraps=Artifact))
    write_artifact(program("lookup"), path := tmp_path / "model.kpad")
    os.utime(path, (0, 0))  # the next write may fall in the same tick of the clock
    for _ in range(2):
        kpad.load(path)
    assert [call.kwargs["check_weights"] for call in opened.call_args_list] == [True, False]
    damage_a_weight(path)
    with pytest.raises(kpad.Error, match="damaged: the checksum of its weights is wrong"):
        kpad.load(path)


def test_old_entries_are_evicted(build, monkeypatch, folder):
    first = cache.cached("first", build)
    monkeypatch.setattr(cache, "SIZE_LIMIT", first.size * 2)
    later = [cache.cached(name, build).path for name in "abcd"]
    assert len(list(folder.rglob("*.kpad"))) == 2
    assert later[-1].exists()
    assert not first.path.exists()


def test_compiling_needs_no_usable_cache(build, folder):
    folder.write_text("a file where the folder should be")
    assert cache.cached("a", build).program().module == program("scalar").module
