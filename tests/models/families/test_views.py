import numpy as np
import pytest

from tests.models.families.tiny import copy_gguf
from vlm_pipeline.decoders.gguf.execution.inputs import positions
from vlm_pipeline.errors import InputError
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.models.families import family_of, internvl, qwen_vl
from vlm_pipeline.options.image import ImageOptions


def open_mmproj(path, **settings):
    file = GgufFile(path)
    return family_of(file)(file, exact=False, **settings)


def view(family, height, width, **options):
    return family.view(np.zeros((height, width, 3), np.uint8), ImageOptions(**options))


@pytest.fixture(scope="module")
def qwen(pair):
    return open_mmproj(pair[1])


@pytest.fixture(scope="module")
def tiled_mmproj(pair, tmp_path_factory):
    sizes = {"image_size": 448, "patch_size": 14, "projector.scale_factor": 2}
    metadata = {f"clip.vision.{key}": size for key, size in sizes.items()} | {"clip.projector_type": "internvl"}
    return copy_gguf(pair[1], tmp_path_factory.mktemp("tiled") / "mmproj.gguf", metadata)


@pytest.fixture(scope="module")
def tiled(tiled_mmproj):
    return open_mmproj(tiled_mmproj)


def test_qwen_detail_sets_the_tokens(qwen):
    assert view(qwen, 2500, 2500, detail="low").tokens == qwen_vl.LOW_TOKENS
    assert view(qwen, 2500, 2500, detail="high").tokens == qwen_vl.MAX_TOKENS
    assert view(qwen, 2500, 2500, detail="high", max_image_tokens=10**6).tokens == qwen_vl.MAX_TOKENS
    assert str(view(qwen, 480, 640, detail="high")) == "one 640x480 view, 300 tokens"


@pytest.mark.parametrize(("edge", "grid", "tiles"), [(100, (13, 18), (0, 0)), (1024, (24, 32), (2, 2))])
def test_auto_follows_the_needed_edge(qwen, tiled, monkeypatch, edge, grid, tiles):
    for module in (qwen_vl, internvl):
        monkeypatch.setattr(module, "needed_edge", lambda rgb: edge)
    assert view(qwen, 1536, 2048).token_grid == grid
    assert view(tiled, 1536, 2048).tiles == tiles


@pytest.mark.parametrize("size", [(1, 1), (1, 9000), (9000, 3), (200, 300), (1200, 900)])
@pytest.mark.parametrize("limit", [1, 7, 64, 100])
def test_qwen_keeps_to_the_token_limit_for_any_shape(qwen, size, limit):
    views = view(qwen, *size, detail="high", max_image_tokens=limit)
    rows, columns = views.token_grid
    assert 1 <= views.tokens == rows * columns <= limit
    assert views.pixels[0].shape == (32 * rows, 32 * columns, 3)


@pytest.mark.parametrize(("limit", "views"), [(256, 1), (767, 1), (768, 3), (None, 9)])
def test_tiles_and_their_overview_keep_to_the_token_limit(tiled, limit, views):
    result = view(tiled, 896, 1792, detail="high", max_image_tokens=limit)
    assert (len(result.pixels), result.tokens) == (views, 256 * views)


def test_tile_limits(tiled):
    assert view(tiled, 10, 9000, detail="high").tiles == (1, internvl.MAX_TILES)
    assert str(view(tiled, 896, 1792, detail="low")) == "one 448x448 view, 256 tokens"
    with pytest.raises(InputError, match=r"256 tokens.*`max_image_tokens`"):
        view(tiled, 10, 10, max_image_tokens=255)


def test_letterboxing_is_honoured(qwen, tiled):
    for family in (qwen, tiled):
        views = view(family, 10, 9000, detail="low", fit="letterbox", image_background=(9, 8, 7))
        assert views.pixels[0][0, 0].tolist() == [9, 8, 7]


def test_internvl_takes_its_placeholder_from_the_template(tiled_mmproj):
    views = view(open_mmproj(tiled_mmproj, template="{{ '<image>\n' }}"), 9, 9, detail="low")
    assert (views.placeholder, views.layout) == ("<image>", ("<img>", 256, "</img>"))


def test_text_after_an_image_goes_on_from_its_longer_side():
    image = [[1, 1, 1], [1, 1, 2], [1, 1, 3], [1, 2, 1], [1, 2, 2], [1, 2, 3]]
    second = [[5, 5, 5], [5, 6, 5]]
    assert positions(11, {1: (2, 3), 8: (2, 1)}).tolist() == [[0] * 3, *image, [4] * 3, *second, [7] * 3]


def test_any_shape_is_tiled_whole_and_within_the_limit(tiled, model):
    chance = np.random.default_rng(0)
    for family in (tiled, model.pipeline.vision.processor):
        for _ in range(20):
            height, width = np.exp(chance.uniform(0, 7.5, 2)).astype(int)
            limit = int(chance.integers(1, 14)) * family.view_tokens
            grey = np.full((height, width, 3), 77, np.uint8)
            views = family.view(grey, ImageOptions(detail="high", max_image_tokens=limit))
            rows, columns = views.tiles
            assert len(views.pixels) == rows * columns + 1
            assert views.tokens == len(views.pixels) * family.view_tokens <= limit
            assert (rows - columns) * (height - width) >= 0
            assert all(each.shape == views.pixels[0].shape and (each == 77).all() for each in views.pixels)
