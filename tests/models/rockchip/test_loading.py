"""What is refused before the runtime is loaded."""

from pathlib import Path

import pytest

from vlm_pipeline.errors import InputError
from vlm_pipeline.models.rockchip import loading
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime.board import CHIPS


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "detect_chip", lambda: CHIPS[0])
    for name in ("m.rkllm", "v.rknn", "mmproj.gguf", "lib.so"):
        Path(name).touch()
    base = {"model": "m.rkllm", "lib": "lib.so", "rkllm_version": "1.3.0"}
    return lambda **options: loading.plan_rkllm(ModelOptions.of(base | options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant": "q4_0"}, "`quant`"),
        ({"device": "cuda"}, "`device`"),
        ({"gpu_layers": 0}, "`gpu_layers`"),
        ({"gpu_memory": 1}, "`gpu_memory`"),
        ({"batch_size": 2}, "`batch_size`"),
        ({"lora_scale": 2}, "`lora_scale`"),
        ({"lora": "missing.rkllm"}, "does not exist"),
        ({"model": "missing.rkllm"}, "does not exist"),
        ({"img_start_token": ""}, "`img_start_token`"),
        ({"max_context_len": loading.MAX_CONTEXT + 1}, "`max_context_len`"),
        ({"n_keep": loading.DEFAULT_CONTEXT}, "`n_keep`"),
        ({"threads": 2}, "3 to 8"),
        ({"threads": 9}, "3 to 8"),
        ({"threads": 3, "cpu_mask": "0xf0"}, "same count"),
        ({"cpu_mask": "0x100"}, "`cpu_mask` cannot be"),
        ({"vision_encoder": "v.rknn"}, "needs `family`"),
        ({"vision_encoder": "mmproj.gguf", "family": "smolvlm"}, "vlm export"),
    ],
)
def test_refused_by_name(plan, options, message):
    with pytest.raises(InputError, match=message):
        plan(**options)


def test_the_width_must_be_known_before_embeddings_go_in(plan):
    with pytest.raises(InputError, match="`embedding_width`"):
        plan()[1].check_width(2048, outputs=1)
    assert plan(family="qwen3-vl")[1].widths == (2048, 2560, 4096)
    assert plan(family="qwen3-vl", embedding_width=8)[1].widths == (8,)
