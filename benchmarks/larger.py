"""Qwen3-VL-2B and Qwen3.5-0.8B at their real sizes, with random weights, beside llama.cpp on the same files.

python -m benchmarks.larger PHOTO_FOLDER. It keeps about 12 GB in .cache/larger and the model store.
"""

import argparse
import statistics
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter

from PIL import Image

from benchmarks import contenders, peers
from benchmarks.report import machine, resident_megabytes, spread, table
from tests.qwen_checkpoint import QWEN3_VL_2B, write_checkpoint
from vlm_pipeline.models.loading import locate, prepare_model
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime.progress import silent

FOLDER = Path(__file__).resolve().parent.parent / ".cache" / "larger"
SIZE = (512, 384)  # which neither side resizes: 192 tokens
QWEN3_5_08B = {
    "model_type": "qwen3_5",
    "tie_word_embeddings": True,
    "text_config": {
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
        | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
    },
    "vision_config": {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
    | {"out_hidden_size": 1024, "num_position_embeddings": 2304},
}


class Ours(contenders.Vlm):
    def answer(self, paths, question, detail, tokens):
        """The penalty keeps random weights from looping, which would end the answer."""
        answer = self.model.ask(question, paths, detail="high", max_new_tokens=tokens, frequency_penalty=2.0)
        times = answer.timings
        assert answer.completion_tokens == tokens
        return answer.prompt_tokens, times.read + times.encode + times.prefill, times.decode


class Peer(contenders.LlamaCppVision):
    def __init__(self, model, flash):
        from tests.oracles import LlamaCpp, llama_cpp

        files, self.llama = locate(ModelOptions(model=model), silent), llama_cpp()
        self.flash, self.encoders, self.projector = flash, {}, files.mmproj
        self.turn = ("<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n")
        self.decoder = LlamaCpp(files.decoder, contenders.THREADS, 1024, flash_attn_type=int(flash))
        self.vocabulary = self.llama.llama_model_get_vocab(self.decoder._model)

    def answer(self, paths, question, detail, tokens):
        self.decoder.clear()
        started = perf_counter()
        position, token = self._prefill(0, paths[0], question, "high")
        first = perf_counter()
        for step in range(tokens - 1):
            token = self.decoder.decode([(0, position + step, token, True)]).argmax()
        return None, first - started, perf_counter() - first

    def _mmproj(self, detail):
        return self.projector


def checkpoint(name):
    if not (folder := FOLDER / name).exists():
        write_checkpoint(folder, *(_qwen3_5() if name == "Qwen3.5-0.8B" else [QWEN3_VL_2B]))
    prepare_model(ModelOptions(model=str(folder)), silent)
    return str(folder)


def _qwen3_5():
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(**QWEN3_5_08B)
    with torch.device("meta"):
        model = transformers.Qwen3_5ForConditionalGeneration(config)
    return config.to_dict(), 0, {name: tuple(each.shape) for name, each in model.named_parameters()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--models", nargs="+", default=["Qwen3.5-0.8B", "Qwen3-VL-2B"])
    parser.add_argument("--rounds", type=int, default=3)
    arguments, rows = parser.parse_args(), []
    FOLDER.mkdir(parents=True, exist_ok=True)
    photos = [FOLDER / f"{index}.png" for index in range(1 + arguments.rounds)]
    for source, target in zip(sorted(arguments.photos.glob("*.jpg")), photos, strict=False):
        Image.open(source).convert("RGB").resize(SIZE).save(target)
    for name in arguments.models:
        model = checkpoint(name)
        sides = {
            "vlm": (Ours, {}),
            "llama.cpp": (Peer, {"flash": True}),
            "llama.cpp, no flash": (Peer, {"flash": False}),
        }
        with ExitStack() as stack:
            pools = {
                side: stack.enter_context(peers.worker(kind, {"model": model} | more))
                for side, (kind, more) in sides.items()
            }
            turns = [
                {
                    side: pool.submit(peers.timed_answers, [photo], peers.QUESTION, "high", 32).result()
                    for side, pool in pools.items()
                }
                for photo in photos
            ][1:]  # the first warms up
            for side, pool in pools.items():
                tokens, first, rest = zip(*(turn[side][1] for turn in turns), strict=True)
                whole, peak = [turn[side][0] for turn in turns], pool.submit(resident_megabytes, peak=True).result()
                rows.append(
                    [
                        name,
                        side,
                        tokens[0] or "",
                        spread(first),
                        f"{31 / statistics.median(rest):.1f}",
                        spread(whole),
                        f"{peak:.0f}",
                    ]
                )
    print(
        machine(),
        table(["Model", "", "Prompt", "First token, s", "Tokens/s", "32 tokens, s", "Peak MB"], rows),
        sep="\n",
    )


if __name__ == "__main__":
    main()
