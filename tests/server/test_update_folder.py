"""What a checkpoint's name may reach."""

import json

import pytest

from nereid.errors import InvalidRequest
from nereid.serving.update_folder import UpdateFolder


@pytest.fixture
def root(tmp_path):
    for name in ("updates/good", "updates-outside"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "model.safetensors").write_text("weights")
    return tmp_path / "updates"


def refusal(root, name):
    with pytest.raises(InvalidRequest) as caught:
        UpdateFolder(str(root)).find(name)
    return str(caught.value)


@pytest.mark.parametrize("outside", ["updates-outside", "absent"])
def test_nothing_outside_is_reached_or_shown_to_exist(root, outside):
    target = root.parent / outside
    (root / "link").symlink_to(target)
    (root / "loop").symlink_to("loop")
    names = ["", "loop", f"../{outside}", f"../{outside}/../updates/good", str(target), "link"]
    for name in [*names, "link/model.safetensors"]:
        assert refusal(root, name) == f"checkpoint: there is no {name!r} inside --update-dir"

    for file in ("model.safetensors", "model.safetensors.index.json", "m-00002-of-00002.gguf"):
        (folder := root / f"with-{file}").mkdir()
        (folder / file).symlink_to(target / "model.safetensors")
        assert refusal(root, folder.name) == f"checkpoint: {file} leads out of --update-dir"
    (folder / "m-00001-of-00002.gguf").touch()
    assert "leads out" in refusal(root, f"{folder.name}/m-00001-of-00002.gguf")

    (root / "config.json").symlink_to(target / "model.safetensors")
    (root / "single.safetensors").touch()
    assert "config.json leads out" in refusal(root, "single.safetensors")

    for shard in (f"../../{outside}/model.safetensors", str(target / "model.safetensors")):
        index = json.dumps({"weight_map": {"a": shard}})
        (root / "good/model.safetensors.index.json").write_text(index)
        assert "a file that its index names leads out" in refusal(root, "good")


@pytest.mark.parametrize("name", ["a\0b", "a" * 5000, "broken"])
def test_odd_names_and_indexes_are_refused(root, name):
    (root / "broken").mkdir()
    (root / "broken/model.safetensors.index.json").write_text('{"weight_map": 3}')
    assert refusal(root, name).startswith("checkpoint: ")


def test_links_inside_are_followed_and_a_change_behind_them_shows(root):
    (root / "blob").write_text("weights")
    (root / "snapshot").mkdir()
    (root / "snapshot/model.safetensors").symlink_to("../blob")
    (root / "latest").symlink_to("snapshot")
    (root.parent / "alias").symlink_to(root)
    folder = UpdateFolder(str(root.parent / "alias"))
    found = [folder.find("latest"), folder.find("latest/model.safetensors")]
    assert [folder.redact_path(each.path) for each in found] == [
        "snapshot",
        "snapshot/model.safetensors",
    ]
    (root / "latest").unlink()
    (root / "snapshot/notes.txt").touch()
    assert all(each.is_unchanged for each in found)
    (root / "blob").write_text("other weights")
    assert not any(each.is_unchanged for each in found)
