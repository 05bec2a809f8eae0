import shutil
import subprocess
import sys

import pytest

import vlm_pipeline as vp
from tests.models.families.references import edit_json
from tests.models.families.tiny import copy_gguf, tiny_checkpoint, tiny_pair
from vlm_pipeline.errors import ModelError
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.models.families import FAMILIES
from vlm_pipeline.models.loading import locate
from vlm_pipeline.models.pairing import mmproj_beside
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime.progress import silent

pytestmark = pytest.mark.usefixtures("own_store")


@pytest.fixture
def decoder(pair, tmp_path):
    return copy_gguf(pair[0], tmp_path / "model.gguf", {"general.name": "Tiny Instruct"})


@pytest.fixture(scope="module")
def sibling(tmp_path_factory):
    """The mmproj of another model of the same shapes."""
    return tiny_pair(tmp_path_factory.mktemp("sibling"), seed=1)[1]


@pytest.fixture(scope="module")
def wider(tmp_path_factory):
    return tiny_pair(tmp_path_factory.mktemp("wider"), width=96)[1]


def test_a_pair_answers_like_its_checkpoint_whatever_else_is_beside_it(pair, decoder, wider, samples):
    shutil.copy(pair[1], decoder.with_name("Tiny.MMPROJ-f16.gguf"))
    shutil.copy(wider, decoder.with_name("mmproj-wider.gguf"))
    copy_gguf(pair[1], decoder.with_name("mmproj-gemma.gguf"), {"clip.projector_type": "gemma3"})
    decoder.with_name("mmproj-broken.gguf").write_bytes(b"GGUF")
    answers = []
    for name in (decoder, pair[0].with_name("checkpoint")):
        with vp.load(name, threads=1, precision="fp32") as model:
            answers.append(model.ask("What?", images=[samples / "chelsea.png"], detail="high", max_new_tokens=8))
    assert answers[0].text == answers[1].text
    assert answers[0].images == ("one 448x288 view, 126 tokens",)


def test_a_text_model_of_the_same_shapes_stays_a_text_model(pair, tmp_path):
    tokens = [text.replace("vision", "spare") for text in GgufFile(pair[0]).metadata["tokenizer.ggml.tokens"]]
    text_model = copy_gguf(pair[0], tmp_path / "text.gguf", {"tokenizer.ggml.tokens": tokens})
    shutil.copy(pair[1], tmp_path)
    with vp.load(text_model, threads=1) as model:
        assert model.pipeline.vision is None
    with pytest.raises(ModelError, match=r"no <\|vision_start\|> token"):
        vp.load(text_model, vision_encoder=pair[1])


def test_two_that_fit_are_named_unless_a_name_decides(pair, decoder, sibling):
    shutil.copy(pair[1], decoder.with_name("mmproj-a.gguf"))
    shutil.copy(sibling, decoder.with_name("mmproj-b.gguf"))
    with pytest.raises(ModelError, match=r"mmproj-a\.gguf, mmproj-b\.gguf.*`vision_encoder`"):
        vp.load(decoder)
    assert locate(ModelOptions(model=decoder), silent).decoder == decoder
    assert locate(ModelOptions(model=decoder, vision_encoder=sibling), silent).mmproj == sibling
    named = copy_gguf(sibling, decoder.with_name("mmproj-c.gguf"), {"general.name": "tiny-instruct"})
    assert mmproj_beside(decoder) == named


def test_one_named_for_another_model_is_not_taken(decoder, sibling):
    copy_gguf(sibling, decoder.with_name("mmproj.gguf"), {"general.name": "Tiny Thinking"})
    with pytest.raises(ModelError, match=r"another model \(mmproj\.gguf\)"):
        mmproj_beside(decoder)


def test_of_one_encoder_the_largest_file_is_taken(pair, decoder):
    for name, padding in (("a", 0), ("b", 64), ("c", 0)):
        decoder.with_name(f"mmproj-{name}.gguf").write_bytes(pair[1].read_bytes() + bytes(padding))
    assert mmproj_beside(decoder).name == "mmproj-b.gguf"


def test_a_mismatch_names_both_and_what_is_supported(pair, decoder, wider, tmp_path):
    without_deepstack = copy_gguf(pair[1], tmp_path / "other.gguf", keep=lambda name: "deepstack" not in name)
    for mmproj, family in ((wider, "Qwen3-VL, 192"), (without_deepstack, "Qwen3.5, 64")):
        with pytest.raises(ModelError) as refusal:
            vp.load(decoder, vision_encoder=mmproj)
        for part in (mmproj, family, decoder, "qwen3vl, 128", *(each.name for each in FAMILIES)):
            assert str(part) in str(refusal.value)


def test_unsupported_families_are_refused_by_name(pair, decoder, tmp_path):
    mmproj = copy_gguf(pair[1], tmp_path / "other.gguf", {"clip.projector_type": "gemma3"})
    with pytest.raises(ModelError, match=r"'gemma3'.*SmolVLM, Qwen2\.5-VL, Qwen3-VL, Qwen3\.5, InternVL3"):
        vp.load(decoder, vision_encoder=mmproj)
    with pytest.raises(ModelError, match="not an mmproj"):
        vp.load(decoder, vision_encoder=decoder)
    with pytest.raises(ModelError, match="is an mmproj"):
        vp.load(pair[1])
    checkpoint = tiny_checkpoint(tmp_path / "checkpoint")
    edit_json(checkpoint / "config.json", lambda config: config.update(model_type="qwen3_vl_moe"))
    with pytest.raises(ModelError, match=r"'qwen3_vl_moe'.*internvl.*qwen3_vl"):
        vp.load(checkpoint)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"use_sliding_window": True}, "sliding-window"),
        ({"model_type": "internlm2"}, "decoder of .*'internlm2'"),
    ],
)
def test_unsupported_decoders_are_refused(tmp_path, change, cause):
    checkpoint = tiny_checkpoint(tmp_path / "checkpoint")
    edit_json(checkpoint / "config.json", lambda config: config["text_config"].update(change))
    with pytest.raises(ModelError, match=cause):
        vp.load(checkpoint)


def test_loading_imports_nothing_that_only_a_first_use_needs():
    code = "import sys, vlm_pipeline.models.loading; print({'ml_dtypes', 'onnx', 'huggingface_hub'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
