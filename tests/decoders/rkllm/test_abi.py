import ctypes
import gc
import weakref
from pathlib import Path

import numpy as np
import pytest

from vlm_pipeline.decoders.rkllm import (
    Images,
    Library,
    Markers,
    Multimodal,
    RunOptions,
    Settings,
    abi,
    packing,
)
from vlm_pipeline.errors import InputError, ModelError

TABLE = [line.split() for line in Path(__file__).with_name("abi.txt").read_text().splitlines() if line[0] != "#"]
ROWS = [(version, *row) for versions, *row in TABLE for version in versions.split(",")]


def structs_of(layout):
    shared = [each for each in vars(abi).values() if isinstance(each, type) and issubclass(each, ctypes.Structure)]
    own = [layout.param, layout.input, layout.infer_param, type(layout.input().multimodal_input)]
    return {each.__name__: each for each in (*shared, *own)}


def places(struct, prefix="", base=0):
    for name, kind in struct._fields_:
        offset = base + getattr(struct, name).offset
        if name in ("content", "image", "video", "audio"):
            yield from places(kind, "" if name == "content" else f"{name}.", offset)
        else:
            yield f"{prefix}{name}={offset}+{ctypes.sizeof(kind)}"


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row[0]}-{row[1]}")
def test_struct_matches_the_header(row):
    version, name, size, *fields = row
    struct = structs_of(abi.LAYOUTS[version])[name]
    assert (ctypes.sizeof(struct), list(places(struct))) == (int(size), fields)


def test_the_table_covers_every_layout():
    assert {row[0] for row in ROWS} == set(abi.LAYOUTS)


def library_file(folder, version):
    path = folder / "librkllmrt.so"
    banner = f"RKLLM SDK (version: {version} | target: Linux | build: 1)" if version else ""
    path.write_bytes(b"\x7fELF\0rkllm-runtime version: %s\0" + banner.encode() + b"\0")
    return path


@pytest.mark.parametrize("version", [*abi.LAYOUTS, "1.3.7"])
def test_the_version_is_read_without_loading(tmp_path, version):
    library = Library.find(library_file(tmp_path, version))
    assert (library.version, library.layout.per_run) == (version, version >= "1.3")
    with pytest.raises(ModelError, match="only on aarch64"):
        library.load()


@pytest.mark.parametrize("version", ["1.1.4", "1.2.0", "1.2.1b1", "1.2.4", "1.3.0b1", "1.4.0", None])
def test_other_versions_are_refused_by_name_unless_overridden(tmp_path, version):
    path = library_file(tmp_path, version)
    with pytest.raises(ModelError, match=f"{version or 'does not state'}.*`rkllm_version`"):
        Library.find(path)
    assert Library.find(path, "1.2.3").layout is abi.LAYOUTS["1.2.3"]
    with pytest.raises(InputError, match="`rkllm_version` cannot be"):
        Library.find(path, "2")


@pytest.mark.linux
def test_search_order(tmp_path, monkeypatch):
    paths = {}
    for name in ("flag", "variable", "loader"):
        (tmp_path / name).mkdir()
        paths[name] = library_file(tmp_path / name, "1.3.0")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"/nowhere:{tmp_path / 'loader'}")
    monkeypatch.setenv("RKLLM_LIB", str(tmp_path / "variable"))
    assert Library.find(paths["flag"]).path == paths["flag"]
    assert Library.find().path == paths["variable"]
    monkeypatch.delenv("RKLLM_LIB")
    assert Library.find().path == paths["loader"]
    with pytest.raises(ModelError, match="does not exist"):
        Library.find(tmp_path / "missing.so")


SETTINGS = Settings(image_markers=Markers("", "", "<pad>"), row_width=4)


def pack(given, version="1.3.0"):
    return packing.pack_inputs([given], RunOptions(), SETTINGS, abi.LAYOUTS[version])


@pytest.mark.parametrize("version", ["1.2.3", "1.3.0"])
def test_a_buffer_is_lent_without_a_copy_and_lives_as_long_as_the_struct(version):
    rows = np.ones((1, 3, 4), np.float32)
    rows.flags.writeable = False
    packed = pack(Multimodal("<image>", Images(rows, (8, 8))), version)
    media = packed[0].multimodal_input
    assert ctypes.addressof(getattr(media, "image", media).image_embed.contents) == rows.ctypes.data
    alive = weakref.ref(rows)
    del rows, media
    gc.collect()
    assert alive() is not None
    del packed
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("a\0b", "NUL"),
        ("\ud800", "not valid Unicode"),
        ([], "not token ids"),
        ([-1], "not token ids"),
        ([packing.MAX_TOKEN_ID + 1], "not token ids"),
        (np.ones(4), "not token ids"),
        (np.ones((2, 3, 4)), r"Give floats of \(T, H\)"),
        (np.ones((0, 4)), r"Give floats of \(T, H\)"),
        (np.ones((2, 5)), "5 wide but the model takes 4"),
        (Multimodal("<image><image>", Images(np.ones((1, 3, 4)), (8, 8))), "2 of <image> but 1"),
        (Multimodal("<video>"), "1 of <video> but 0"),
    ],
)
def test_input_that_would_mislead_the_runtime_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        pack(given)


def test_the_batch_size_is_bounded():
    layout = abi.LAYOUTS["1.3.0"]
    with pytest.raises(InputError, match="n_batch"):
        packing.pack_settings(layout.param(), "m", Settings(n_batch=packing.MAX_BATCH + 1), layout)
