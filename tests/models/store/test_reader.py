"""The text reader in the store. Its publisher's repositories are stood in for by a loopback hub."""

import hashlib
import json
import shutil
from dataclasses import replace

import onnx
import pytest
import yaml
from huggingface_hub import constants, hf_api

import vlm_pipeline as vp
from tests.loopback_hub import serving_hub
from tests.new_user import run_as_new_user
from tests.ocr.pictures import LINES, drawn, pixels
from tests.ocr.weights import rapidocr_models
from vlm_pipeline.diagnostics import doctor
from vlm_pipeline.models import text_reader as loading
from vlm_pipeline.models.store import reader as stored_reader
from vlm_pipeline.models.store import reader_origins
from vlm_pipeline.models.store.reader_origins import GRAPH, PINS, SETTINGS
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pool import ModelPool
from vlm_pipeline.runtime.progress import silent

DETECTION, RECOGNITION = (pin.repo.partition("/")[2] for pin in PINS)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The wheel's graphs, laid out as the publisher's: the dictionary is in a file beside its graph."""
    root = tmp_path_factory.mktemp("published")
    for name in (DETECTION, RECOGNITION):
        (root / name).mkdir()
    shutil.copy(rapidocr_models() / "PP-OCRv6_det_small.onnx", root / DETECTION / GRAPH)
    (root / DETECTION / SETTINGS).write_text("PostProcess:\n  name: DBPostProcess\n")
    model = onnx.load(rapidocr_models() / "PP-OCRv6_rec_small.onnx")
    write_dictionary(root, model.metadata_props.pop().value.split("\n"))
    onnx.save(model, root / RECOGNITION / GRAPH)
    return root


def write_dictionary(root, characters):
    settings = {"PostProcess": {"name": "CTCLabelDecode", "character_dict": characters}}
    (root / RECOGNITION / SETTINGS).write_text(yaml.safe_dump(settings, allow_unicode=True), "utf-8")


@pytest.fixture(autouse=True)
def new_store(own_home, monkeypatch):
    monkeypatch.delenv("VLM_TEXT_READER")
    monkeypatch.setenv("VLM_KERNELS", "portable")
    loading._tell_once.cache_clear()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub, which this process's client talks to."""
    with serving_hub() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        yield hub


def publish(hub, published):
    for pin in PINS:
        hub.publish(pin.repo, published / pin.repo.partition("/")[2], pin.revision)


def test_a_first_use_fetches_the_pinned_revisions_and_later_ones_need_no_network(hub, published, monkeypatch):
    graphs = [(published / name / GRAPH).read_bytes() for name in (DETECTION, RECOGNITION)]
    pins = [replace(pin, sha256=hashlib.sha256(graph).hexdigest()) for pin, graph in zip(PINS, graphs, strict=True)]
    monkeypatch.setattr(reader_origins, "PINS", pins)
    publish(hub, published)
    assert [line.text for line in loading.find_text_reader(1).read(pixels(drawn())).lines] == LINES
    assert all(f"/{pin.repo}/resolve/{pin.revision}/{GRAPH}" in hub.requests for pin in PINS)
    hub.requests.clear()
    assert loading.find_text_reader(1)
    assert hub.requests == []


def test_graphs_other_than_the_pinned_ones_are_refused(hub, published, tmp_path):
    publish(hub, published)
    done = run_as_new_user(hub, tmp_path / "user", "pull", "pp-ocr")
    assert done.returncode == 1
    assert "is not the file that its publisher released" in done.stderr
    assert not list((tmp_path / "user").rglob("detection.onnx"))


def test_without_it_the_user_is_told_once_how_to_get_it(hub, caplog):
    assert [loading.find_text_reader(), loading.find_text_reader(), loading.can_have_text_reader()] == [
        None,
        None,
        False,
    ]
    (notice,) = caplog.messages
    assert "without the text reader" in notice
    assert "`vlm pull pp-ocr --from FOLDER`" in notice


def test_a_server_that_went_without_it_takes_it_up_once_it_is_pulled(hub):
    with ModelPool() as pool:
        assert pool.lease(ModelOptions(threads=1)).text_reader is None
        stored_reader.copy_from(rapidocr_models(), silent)
        assert pool.lease(ModelOptions(threads=1)).text_reader


def test_switched_off_it_is_neither_fetched_nor_missed(hub, caplog, monkeypatch):
    monkeypatch.setenv("VLM_TEXT_READER", "off")
    assert (loading.find_text_reader(), hub.requests, caplog.messages) == (None, [], [])


def test_it_is_pulled_from_a_folder_listed_and_removed(run_vlm):
    pulled = run_vlm("pull", "pp-ocr", "--from", rapidocr_models())
    assert (pulled.returncode, pulled.stdout.strip()) == (0, str(stored_reader.location())), pulled.stderr
    assert run_vlm("list").stdout.startswith("pp-ocr ")
    assert "passes its self-check" in doctor._text_reader().state
    assert run_vlm("rm", "pp-ocr").returncode == 0
    assert doctor._text_reader().state == "not stored yet"


def test_damage_is_found_and_mended_from_the_same_folder_and_a_newer_format_is_refused():
    folder = stored_reader.copy_from(rapidocr_models(), silent)
    with (folder / "recognition.onnx").open("r+b") as file:
        file.seek(5_000_000)
        file.write(b"damage")
    assert doctor._text_reader().is_problem
    assert loading.load_text_reader(1)
    assert stored_reader.damage() is None
    (folder / "manifest.json").write_text('{"format_version": 2}')
    with pytest.raises(vp.VlmError, match="Upgrade vlm"):
        loading.load_text_reader(1)


def shifted(characters):
    return [*characters[1:], characters[0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [(shifted, "failed its self-check"), (lambda characters: characters[:99], "dictionary has 99")],
)
def test_a_wrong_dictionary_is_refused_and_the_stored_reader_stays(published, tmp_path, change, message):
    folder = stored_reader.copy_from(rapidocr_models(), silent)
    wrong = shutil.copytree(published, tmp_path / "wrong")
    write_dictionary(wrong, change(json.loads((folder / "characters.json").read_bytes())))
    with pytest.raises(vp.VlmError, match=message):
        stored_reader.copy_from(wrong, silent)
    assert stored_reader.damage() is None


def test_a_folder_that_lacks_something_says_what(published, tmp_path):
    def refusal():
        with pytest.raises(vp.InputError) as caught:
            stored_reader.copy_from(tmp_path / "given", silent)
        return str(caught.value)

    assert "is not a folder" in refusal()
    shutil.copytree(published / DETECTION, tmp_path / "given")
    assert "has no recognition graph" in refusal()
    shutil.copy(published / RECOGNITION / GRAPH, tmp_path / "given" / "other.onnx")
    assert "has no dictionary" in refusal()
    (tmp_path / "given" / "cut.onnx").write_bytes((published / DETECTION / GRAPH).read_bytes()[:999])
    assert "cut.onnx cannot be read" in refusal()
