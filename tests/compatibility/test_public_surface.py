"""The keywords, routes and fields that the releases' manuals describe."""

import json
from pathlib import Path

import pytest

import vlm_pipeline as vp
from tests.scripted import scripted_pipeline
from tests.ui.server.serving import RED, image, picture, question, running
from vlm_pipeline.decoders import rkllm

LOAD = {
    **{"quant": "q4_0", "vision_encoder": "v.rknn", "precision": "fp32", "max_context_len": 512, "batch_size": 1},
    **{"threads": 2, "encoder_threads": 1, "device": "cpu", "encoder_provider": "cpu", "gpu_layers": 0},
    **{"gpu_memory": 1.5, "lora": Path("l.gguf"), "lora_scale": 0.5, "family": "qwen3-vl", "embedding_width": 8},
    **{"encoder_input_shape": "64x96", "img_start_token": "", "img_end_token": "", "img_content_token": "<i>"},
    **{"lib": "librkllmrt.so", "rkllm_version": "1.2.3", "n_keep": 4, "role": "tool", "keep_history": False},
    **{"cpu_mask": 0xF0, "base_domain_id": 1, "embed_flash": False},
}
EACH_ANSWER = [
    {"detail": "low", "max_image_tokens": 64, "fit": "letterbox", "image_background": (0, 0, 0), "norm": "clip"},
    {"norm_mean": "0.5,0.5,0.5", "norm_std": [1, 1, 1], "system": "Be brief.", "max_new_tokens": 50, "seed": 1},
    {"temperature": 1, "top_k": 4, "top_p": 0.9, "min_p": 0.1, "repeat_penalty": 1.1, "stop": "never"},
    {"frequency_penalty": 0.1, "presence_penalty": 0.1, "mirostat": 2, "mirostat_tau": 4, "mirostat_eta": 0.2},
    {"enable_thinking": False, "skip_special_token": False, "choices": ["yes", "no"], "schema": None, "pages": None},
]
ANSWER_FIELDS = "text finish_reason prompt_tokens completion_tokens cached_tokens timings images notes"
INSPECT_FIELDS = """path architecture tensors vocabulary layers width heads kv_heads head_size rotary_size context
    epsilon deepstack batch_size provider kernels gpu_layers file_bytes weights_pool_bytes activations_pool_bytes
    kv_per_token_bytes state_per_sequence_bytes kv_pool_in_use_bytes kv_pool_limit_bytes prefix_cache_limit_bytes"""
CHAT_FIELDS = """id object created model choices.message.role choices.message.content choices.finish_reason notes
    usage.prompt_tokens usage.completion_tokens usage.total_tokens usage.prompt_tokens_details.cached_tokens
    timings.prompt_n timings.prompt_ms timings.predicted_n timings.predicted_ms timings.predicted_per_second"""
OLLAMA_FIELDS = """model created_at done done_reason total_duration load_duration prompt_eval_count
    prompt_eval_duration eval_count eval_duration notes"""
MODEL_FIELDS = "id object created owned_by aliases max_model_len meta.n_ctx architecture.input_modalities"
PROPERTIES = "model_alias total_slots default_generation_settings.n_ctx modalities.vision media_marker"
ASKED = question("hi", image(picture(RED)))
ROUTES = {
    **dict.fromkeys(["/", "/health", "/readyz"], (None, "status")),
    **dict.fromkeys(["/v1/models", "/models"], (None, "object data.id")),
    **dict.fromkeys(["/v1/models/any", "/models/any"], (None, MODEL_FIELDS)),
    **dict.fromkeys(["/v1/chat/completions", "/chat/completions"], (ASKED, CHAT_FIELDS)),
    **dict.fromkeys(["/props", "/upstream/any/props"], (None, PROPERTIES)),
    "/api/version": (None, "version vlm_version"),
    "/api/tags": (None, "models.name models.model models.modified_at models.size models.digest models.details"),
    "/api/ps": (None, "models.name models.expires_at models.size_vram models.context_length"),
    "/api/show": ({}, "modified_at details model_info capabilities modelfile parameters template"),
    "/api/chat": ({"messages": [{"role": "user", "content": "hi"}], "stream": False}, f"message {OLLAMA_FIELDS}"),
    "/api/generate": ({"prompt": "hi", "stream": False}, f"response {OLLAMA_FIELDS}"),
}
METRICS = "requests_total request_seconds requests_running requests_queued tokens_total images_total stage_seconds"


def names_in(value, prefix=""):
    if isinstance(value, list):
        return {name for item in value for name in names_in(item, prefix)}
    items = value.items() if isinstance(value, dict) else ()
    return {name for key, item in items for name in (prefix + key, *names_in(item, f"{prefix}{key}."))}


@pytest.mark.parametrize("name", LOAD)
def test_load_takes_each_keyword(name):
    with pytest.raises(vp.ModelError, match="Unknown model"):
        vp.load("no such model", **{name: LOAD[name]})


@pytest.mark.parametrize("keywords", EACH_ANSWER, ids=range(len(EACH_ANSWER)))
def test_questions_and_captions_take_each_keyword(keywords, samples):
    model, photo = vp.Model(scripted_pipeline(lambda *_: ["yes"])), samples / "chelsea.png"
    assert model.ask("hi", [photo], **keywords).text == "yes"
    assert model.stream(prompt="hi", images=photo, **keywords).collect().text == "yes"
    (row,) = model.caption(photo, **keywords, prompt="hi", style=None, prefix="a", suffix="b")
    assert row.keys() >= {"path", "caption", "finish_reason", "prompt_tokens", "completion_tokens"}
    assert row["caption"] == "a yes b"


def test_video_keywords():
    with pytest.raises(vp.ImageError, match="no such file"):
        vp.Model(scripted_pipeline()).chat("Be brief.").ask("hi", video="missing.mp4", frames=2)


def test_routes_and_their_fields():
    with running(scripted_pipeline()) as server:
        for route, (body, wanted) in ROUTES.items():
            reply = server.get(route) if body is None else server.post(route, body)
            assert reply.status_code == 200 and names_in(reply.json()) >= set(wanted.split()), route
        assert server.post("/embeddings", {"content": []}).json()["error"].keys() == {
            "message",
            "type",
            "param",
            "code",
        }
        assert all(f"vlm_{name}" in server.get("/metrics").text for name in METRICS.split())


def test_printed_fields(run_vlm, vlm_home):
    answer = json.loads(run_vlm("ask", "hi", "-m", "smolvlm-256m", "--max-new-tokens", 1, "--json").stdout)
    assert answer.keys() >= set(ANSWER_FIELDS.split())
    assert answer["timings"].keys() >= {"read", "encode", "prefill", "decode"}
    assert json.loads(run_vlm("inspect", "smolvlm-256m", "--json").stdout).keys() >= set(INSPECT_FIELDS.split())


def test_the_rkllm_binding_keeps_its_names():
    names = "Images Library Markers Multimodal Result Run RunOptions Runtime Sampling Settings Videos default_settings"
    assert set(names.split()) <= set(rkllm.__all__) & vars(rkllm).keys()
