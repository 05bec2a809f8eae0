import logging
from contextlib import closing
from threading import Event
from typing import get_args

import numpy as np
import pytest

from tests.encoders.exported import install_rknnlite, write_encoder
from vlm_pipeline.encoders.exported_encoder import join_outputs
from vlm_pipeline.encoders.normalise import PRESETS
from vlm_pipeline.encoders.vision import fingerprint
from vlm_pipeline.errors import InputError, ModelError, VlmError
from vlm_pipeline.models.rockchip.encoders import EXPORTED_FAMILIES, load_exported_vision
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.options.rockchip import MAX_ENCODER_SIDE, FamilyName

WIDE_RED = np.full((30, 60, 3), (255, 0, 0), np.uint8)


def load(path, width=None, processor=None, **options):
    return load_exported_vision(ModelOptions.of(dict(vision_encoder=path, **options)), width, processor)


def embed(vision, rgb=WIDE_RED):
    views = vision.processor.view(rgb, ImageOptions())
    return vision.embed(views, vision.processor.norm, fingerprint(views, vision.processor.norm), Event())


DOCUMENTED = {
    "smolvlm": (512, 64, "siglip", "<image>"),
    "qwen2-vl": (392, 196, "clip", "<|image_pad|>"),
    "qwen2.5-vl": (392, 196, "clip", "<|image_pad|>"),
    "qwen3-vl": (448, 196, "siglip", "<|image_pad|>"),
    "qwen3.5": (448, 196, "siglip", "<|image_pad|>"),
    "internvl3": (448, 256, "imagenet", "<IMG_CONTEXT>"),
    "minicpm-v": (448, 64, "siglip", "<unk>"),
    "deepseek-ocr": (448, 57, "siglip", "<\uff5c\u2581pad\u2581\uff5c>"),
}


@pytest.mark.parametrize("name", get_args(FamilyName))
def test_each_family_pads_with_grey_to_its_documented_size(name):
    side, tokens, norm, content = DOCUMENTED[name]
    family = EXPORTED_FAMILIES[name]
    views = family.view(WIDE_RED, ImageOptions())
    [pixels] = views.pixels
    assert (pixels.shape, views.tokens) == ((side, side, 3), tokens)
    assert (family.norm, family.markers.content) == (PRESETS[norm], content)
    assert (pixels[: side // 4] == 128).all() and (pixels[side // 4 : -side // 4] == (255, 0, 0)).all()


@pytest.mark.parametrize("options", [{"detail": "high"}, {"max_image_tokens": 63}])
def test_image_options_that_cannot_be_met_are_refused(options):
    with pytest.raises(InputError, match=r"`detail|`max_image_tokens`"):
        EXPORTED_FAMILIES["smolvlm"].view(WIDE_RED, ImageOptions(**options))


@pytest.mark.parametrize(
    ("family", "file", "widths"),
    [
        ("qwen3-vl", "Qwen3-VL-4B-Instruct_w8a8_rk3588.rkllm", (2560,)),
        ("qwen3.5", "qwen3.5_0.8b_w4a16_rv1126b.rkllm", (1024,)),
        ("smolvlm", "smolvlm-256m.rkllm", (576,)),
        ("qwen2-vl", "qwen2-vl-72b-8bit.rkllm", (1536, 3584)),
    ],
)
def test_a_models_width_is_known_from_its_name(tmp_path, family, file, widths):
    assert EXPORTED_FAMILIES[family].widths_of(tmp_path / "2b" / file) == widths


def test_deepstack_outputs_are_joined_per_token_in_graph_order(tmp_path):
    path = write_encoder(tmp_path / "v.onnx", size=None, cell=32, outputs=4, grid=True)
    vision = load(path, 32, family="qwen3-vl", encoder_input_shape="64x128")
    rows = embed(vision)
    assert vision.processor.view(WIDE_RED, ImageOptions()).token_grid == (2, 4)
    red = np.array([1, -1, -1] * 3)[:8]
    np.testing.assert_allclose(rows, np.tile(np.concatenate([red + k for k in range(4)]), (8, 1)), atol=1e-4)


def test_a_fixed_file_gives_its_own_size_and_token_count(tmp_path):
    path = write_encoder(tmp_path / "v.onnx", size=(48, 48), cell=16, rank=3, name="onnx::Conv_0")
    vision = load(path, 8, family="smolvlm", img_end_token="")
    assert embed(vision).shape == (9, 8)
    assert vision.processor.view(WIDE_RED, ImageOptions()).layout == ("<fake_token_around_image><global-img>", 9)


def test_the_models_own_viewer_serves_when_no_family_is_named(tmp_path):
    path = write_encoder(tmp_path / "v.onnx", size=(512, 512), cell=64)
    assert embed(load(path, 8, EXPORTED_FAMILIES["smolvlm"])).shape == (64, 8)
    with pytest.raises(ModelError, match="Give its `family`"):
        embed(load(path, 8, EXPORTED_FAMILIES["internvl3"]))


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ({}, {}, "Give `family`"),
        ({}, {"processor": EXPORTED_FAMILIES["smolvlm"], "img_start_token": "x"}, "Give `family` too"),
        ({}, {"family": "qwen2-vl", "width": 16}, "8 wide but the decoder takes 16"),
        ({"cell": 32}, {"family": "qwen3-vl", "width": 32}, "8 wide but the decoder takes 32"),
        ({"size": (56, 56)}, {"family": "qwen2-vl", "encoder_input_shape": "84x84"}, "takes 56x56"),
        ({}, {"family": "qwen2-vl", "encoder_input_shape": "100x100"}, "multiples of 28"),
        ({}, {"family": "qwen2-vl", "encoder_input_shape": (MAX_ENCODER_SIDE + 1, 28)}, "up to 4096"),
        ({}, {"family": "qwen3.5"}, "gave 256 tokens where this family expects 196"),
        ({"grid": True}, {"family": "qwen3.5"}, "`encoder_input_shape`"),
        ({"grid": True}, {"family": "internvl3"}, "grid_thw"),
        ({}, {"family": "qwen2-vl", "precision": "int8"}, "`precision` cannot apply"),
    ],
)
def test_mismatches_are_named(tmp_path, file, options, message):
    path = write_encoder(tmp_path / "v.onnx", **{"size": None, "cell": 28} | file)
    with pytest.raises(InputError, match=message):
        embed(load(path, **options))


def test_damaged_files_and_outputs(tmp_path):
    path = tmp_path / "v.onnx"
    with pytest.raises(ModelError, match="does not exist"):
        load(path, family="smolvlm")
    path.write_text("<html>")
    with pytest.raises(ModelError, match=r"v\.onnx"):
        load(path, family="smolvlm")
    for outputs in (
        [np.ones(3)],
        [np.ones((2, 3, 4))],
        [np.ones((2, 3)), np.ones((3, 3))],
        [np.full((2, 2), np.inf)],
    ):
        with pytest.raises(ModelError):
            join_outputs(outputs, path)


@pytest.mark.linux
def test_rknn_gets_raw_bytes_loads_once_and_leaves_this_process_alone(tmp_path, monkeypatch, capfd):
    install_rknnlite(tmp_path, monkeypatch)
    path = tmp_path / "v.rknn"
    path.touch()
    onnx = load(write_encoder(tmp_path / "v.onnx", size=None, cell=32, outputs=4), family="qwen3-vl")
    vision = load(path, family="qwen3-vl")
    with closing(vision.encoder) as encoder:
        for rgb in (WIDE_RED, 255 - WIDE_RED):
            np.testing.assert_allclose(embed(vision, rgb), embed(onnx, rgb), atol=1e-4)
        assert path.read_text() == "loaded\n"
        with pytest.raises(InputError, match="normalisation built in"):
            encoder.encode(WIDE_RED, PRESETS["clip"])
        with pytest.raises(ModelError, match="`encoder_input_shape`"):
            encoder.encode(WIDE_RED, PRESETS["siglip"])
        with pytest.raises(VlmError, match=r"crashed \(Segmentation fault"):
            embed(vision, np.full((448, 448, 3), 13, np.uint8))
        assert embed(vision, WIDE_RED // 2).shape == (196, 32)
    assert path.read_text().split() == ["loaded", "loaded", "released"]
    assert logging.getLevelName("INFO") == logging.INFO
    assert capfd.readouterr() == ("", "")


@pytest.mark.linux
def test_rknn_failures_name_their_remedy(tmp_path, monkeypatch):
    path = tmp_path / "invalid.rknn"
    path.touch()
    with pytest.raises(InputError, match="`encoder_threads` cannot apply"):
        load(path, family="smolvlm", encoder_threads=2)
    install_rknnlite(tmp_path, monkeypatch)
    with pytest.raises(ModelError, match=r"could not load.*It printed: W rknn"):
        load(path, family="smolvlm")
    (tmp_path / "site/rknnlite/api.py").unlink()
    with pytest.raises(ModelError, match=r"vlm-pipeline\[rknn\]"):
        load(path, family="smolvlm")
