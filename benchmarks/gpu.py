"""Speed on a GPU: python -m benchmarks.gpu PHOTO_FOLDER [--device vulkan]

One stream of a decoder of Qwen3-0.6B's shape, and captioning, each beside the CPU. With CUDA, captioning is also
beside transformers on the same card.
"""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path
from threading import Event
from time import perf_counter

import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.contenders import CHECKPOINT, Transformers, Vlm
from benchmarks.decoder import write_qwen3
from benchmarks.peers import QUESTION
from benchmarks.report import machine, spread, table
from tests.decoders.gguf.vocabularies import byte_level
from tests.tiny_gguf import open_engine
from vlm_pipeline.messages import RawPrompt
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.runtime.cores import core_count
from vlm_pipeline.runtime.devices import nvidia_description

QWEN_TOKENS, PROMPT, STEPS, ROUNDS = 151936, 128, 256, 5
BATCHES = (16, 64)


def random_decoder(path, kind):
    vocabulary = byte_level()
    filler = [f"w{number}" for number in range(QWEN_TOKENS - len(vocabulary["tokenizer.ggml.tokens"]))]
    kinds = np.concatenate([vocabulary["tokenizer.ggml.token_type"], np.ones(len(filler), int)])
    return write_qwen3(path, byte_level(tokens=vocabulary["tokenizer.ggml.tokens"] + filler, token_type=kinds), kind)


def one_stream(path, device):
    """Tokens a second, sampling included. The penalty keeps random weights from looping, which would end the answer."""
    options, rates = GenerationOptions(max_new_tokens=STEPS, frequency_penalty=2.0), []
    with closing(open_engine(path, device=device)) as engine:
        for turn in range(1 + ROUNDS):
            prompt = RawPrompt(tuple(range(1000 + turn, 1000 + turn + PROMPT)))
            answer = list(engine.generate(prompt, options, Event(), None))[-1].answer
            rates.append((answer.completion_tokens - 1) / answer.timings.decode)
        return [device, engine.runner.gpu.attention if engine.runner.gpu else "", spread(rates[1:], 0)]


def distinct_copies(photos, folder, count):
    """Each is cropped a little differently, so that no cache knows it."""
    from PIL import Image

    for index in range(count):
        image, margin = Image.open(photos[index % len(photos)]).convert("RGB"), index // len(photos)
        image.crop((margin, 0, image.width, image.height)).save(folder / f"{index}.jpg", quality=90)
    return [folder / f"{index}.jpg" for index in range(count)]


def captioning(contender, photos):
    """Images a second in each part but the first, which warms up; and the mean length of a caption."""
    rates, lengths = [], []
    for part in np.array_split(photos, 4):
        started = perf_counter()
        lengths += [tokens for _, _, tokens in contender.answer(list(part), QUESTION, "low")]
        rates.append(len(part) / (perf_counter() - started))
    return [spread(rates[1:], 1), f"{np.mean(lengths):.1f}"]


def caption_rows(photos, arguments):
    def ours(device, batch, photos):
        contender = Vlm(arguments.checkpoint, device=device, threads=core_count(), batch_size=batch)
        with contender.model:
            return [f"vlm, {device}", batch, *captioning(contender, photos)]

    rows = [ours("cpu", BATCHES[0], photos[: len(photos) // 4])]
    for batch in BATCHES:
        rows.append(ours(arguments.device, batch, photos))
        for dtype in ("float16", "bfloat16") if arguments.device == "cuda" else ():
            peer = Transformers(dtype, batch, arguments.checkpoint, "cuda", core_count())
            rows.append([f"transformers, {dtype}", batch, *captioning(peer, photos)])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, nargs="?", help="a folder of JPEG photographs; without it, no captioning")
    parser.add_argument("--device", default="cuda", choices=["cuda", "vulkan"])
    parser.add_argument("--checkpoint", default=CHECKPOINT)
    parser.add_argument("--types", nargs="*", default=["Q8_0", "Q4_0"])
    parser.add_argument("--images", type=int, default=512, help="to caption on the GPU; the CPU gets a quarter")
    arguments = parser.parse_args()
    print(machine(), f"{core_count()} cores;", nvidia_description())
    with tempfile.TemporaryDirectory() as scratch:
        paths = {kind: random_decoder(Path(scratch, f"{kind}.gguf"), Type[kind]) for kind in arguments.types}
        rows = [[kind, *one_stream(paths[kind], device)] for kind in paths for device in (arguments.device, "cpu")]
        print(table(["Qwen3-0.6B", "Device", "Attention", "Tokens/s"], rows), flush=True)
        if not arguments.photos:
            return
        photos = distinct_copies(sorted(arguments.photos.glob("*.jpg")), Path(scratch), arguments.images)
        print(table(["SmolVLM-256M", "Batch", "Images/s", "Tokens"], caption_rows(photos, arguments)))


if __name__ == "__main__":
    main()
