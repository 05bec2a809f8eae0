import shutil
from pathlib import Path

import pytest

from vlm_pipeline.errors import InputError, ModelError
from vlm_pipeline.models.store.combinations import MAX_NAME_LENGTH, apply_saved, forget, save, saved_names
from vlm_pipeline.options.model import ModelOptions

FIXTURE = Path(__file__).parents[2] / "compatibility" / "released" / "combination-v1.json"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VLM_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home" / "combinations"


def test_a_saved_name_works_from_anywhere_and_explicit_options_win(tmp_path, monkeypatch):
    for name in ("m.rkllm", "v.rknn"):
        Path(name).touch()
    given = {"family": "qwen3-vl", "encoder_input_shape": "64x96", "cpu_mask": 240}
    save("board", ModelOptions.of(dict(model="m.rkllm", vision_encoder="v.rknn", n_keep=4, **given)))
    monkeypatch.chdir("/")
    expected = ModelOptions.of(dict(model=tmp_path / "m.rkllm", vision_encoder=tmp_path / "v.rknn", n_keep=7, **given))
    assert apply_saved(ModelOptions.of({"model": "board", "n_keep": 7})) == expected
    assert saved_names() == ["board"]
    assert forget("board") and not forget("board")
    assert apply_saved(ModelOptions(model="board")).model == "board"
    assert (tmp_path / "m.rkllm").exists()


@pytest.mark.parametrize("name", ["", "../x", "a/b", ".hidden", "m.rkllm", "x" * (MAX_NAME_LENGTH + 1)])
def test_bad_names(name):
    with pytest.raises(InputError, match="cannot be called"):
        save(name, ModelOptions(threads=1))
    assert not forget(name)


def test_a_missing_file_is_not_saved():
    with pytest.raises(InputError, match="does not exist"):
        save("board", ModelOptions(model="typo.rkllm"))
    assert saved_names() == []


def test_version_1_opens_and_a_newer_or_damaged_file_is_refused(folder):
    folder.mkdir(parents=True)
    stored = Path(shutil.copy(FIXTURE, folder / "old.json"))
    options = apply_saved(ModelOptions(model="old"))
    assert (options.rockchip.family, options.rockchip.encoder_input_shape, options.rockchip.keep_history) == (
        "qwen3-vl",
        (448, 448),
        False,
    )
    for text, message in (('{"version": 2}', "format version 2"), ("[", "damaged"), ("[]", "damaged")):
        stored.write_text(text)
        with pytest.raises(ModelError, match=message):
            apply_saved(ModelOptions(model="old"))
