"""The GGUF engine beside a natively built llama.cpp, on the same files: python -m benchmarks.decoder

Needs llama-cpp-python. Each side runs in a process of its own and decodes greedily; the repeats take turns.
SmolVLM is too narrow for K-quants' blocks, so llama.cpp's quantiser makes its Q4_K_M mostly Q5_0.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from threading import Event
from time import perf_counter

import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.report import machine, resident_megabytes, spread, table
from tests import oracles
from tests.llama_cpp_source import CACHE, llama_cpp_source
from tests.tiny_gguf import open_engine, write_gguf
from vlm_pipeline.decoders.gguf.execution.inputs import from_tokens
from vlm_pipeline.decoders.gguf.execution.prefix_cache import PrefixCache
from vlm_pipeline.decoders.gguf.execution.requests import Request
from vlm_pipeline.decoders.gguf.graph.compiler import compile_decoder
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.kernels.library import own_kernels
from vlm_pipeline.messages import RawPrompt
from vlm_pipeline.models.loading import locate
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime.progress import silent

FOLDER = CACHE / "benchmark-decoder"
TYPES = ["Q8_0", "Q4_0", "Q4_K_M"]
FILES = [
    *(f"smolvlm-256m.{kind}" for kind in ["F16", "own-Q8_0", *TYPES]),
    *(f"qwen3-0.6b.{kind}" for kind in TYPES),
]
STREAMS, STREAM_PROMPT, CONTEXT = 8, 8, 1024
TEXT = (
    "The harbour was quiet that morning. Two boats lay at the pier, and a man in a yellow coat "
    "was mending a net while the gulls waited on the roof of the fish market. By nine the fog had lifted, "
    "and the ferry from the islands came in with the post, a crate of lemons and eleven passengers."
)


def prepare(name):
    """The named file, made on first use and compiled."""
    model, _, kind = name.rpartition(".")
    path = smolvlm("q8_0") if kind.startswith("own") else FOLDER / f"{name}.gguf"
    if not path.exists():
        source = smolvlm("bf16") if model == "smolvlm-256m" else random_qwen3()
        oracles.quantise(source, path.with_suffix(".draft"), kind, pure=False).rename(path)
    compile_decoder(GgufFile(path))
    return path


def smolvlm(quant):
    return locate(ModelOptions(model="smolvlm-256m", quant=quant), silent).decoder


def random_qwen3():
    if (path := FOLDER / "qwen3-0.6b.F16.gguf").exists():
        return path
    vocabulary = GgufFile(llama_cpp_source() / "models" / "ggml-vocab-qwen2.gguf").metadata
    metadata = {key: value for key, value in vocabulary.items() if key.startswith("tokenizer.")}
    return write_qwen3(path.with_suffix(".draft"), metadata, Type.F16).rename(path)


def write_qwen3(path, metadata, kind, layers=28, width=1024, inner=3072, heads=16, kv_heads=8, head_size=128):
    """Random weights in the shape of Qwen3-0.6B. `metadata` is the vocabulary."""
    sizes = {"block_count": layers, "context_length": 40960, "embedding_length": width, "feed_forward_length": inner}
    sizes |= {"attention.head_count": heads, "attention.head_count_kv": kv_heads, "rope.freq_base": 1e6}
    sizes |= {"attention.key_length": head_size, "attention.value_length": head_size}
    metadata |= {f"qwen3.{key}": value for key, value in (sizes | {"attention.layer_norm_rms_epsilon": 1e-6}).items()}
    queries, keys = heads * head_size, kv_heads * head_size
    layer = {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    layer |= {"attn_output": (width, queries), "ffn_gate": (inner, width), "ffn_up": (inner, width)}
    layer |= {"ffn_down": (width, inner), "attn_norm": (width,), "ffn_norm": (width,)}
    layer |= {"attn_q_norm": (head_size,), "attn_k_norm": (head_size,)}
    shapes = {"token_embd": (len(metadata["tokenizer.ggml.tokens"]), width), "output_norm": (width,)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": np.ones(shape) if len(shape) == 1 else random.standard_normal(shape, np.float32) * 0.02
        for name, shape in shapes.items()
    }
    return write_gguf(path, "qwen3", metadata, tensors, kind)


class Greedy(Request):
    """A request for a fixed number of tokens, which reports when each was chosen."""

    def __init__(self, inputs, count):
        super().__init__(inputs, Event())
        self.times, self._count = [], count

    def accept(self, hidden, logits, prompt_done):
        if prompt_done:
            self.next_tokens = [int(logits[-1].argmax())]
            self.times.append(perf_counter())
            self.done = len(self.times) == self._count


class Ours:
    def __init__(self, path, threads):
        self._engine = open_engine(path, threads=threads, batch_size=STREAMS, max_context_len=CONTEXT)
        # No prompt repeats, and the peer keeps none either.
        self._engine.scheduler.prefixes = PrefixCache(self._engine.runner.kv, 0)

    def tokenize(self, text):
        return self._engine.tokenizer.encode(text, special=False)

    def logits(self, tokens):
        return self._engine.forward(RawPrompt(tuple(tokens)), "logits")

    def run(self, prompts, steps):
        """Seconds until every prompt has its first token, and for `steps` further ones of each."""
        started = perf_counter()
        jobs = [Greedy(from_tokens(self._engine.runner, prompt, []), 1 + steps) for prompt in prompts]
        for job in jobs:
            self._engine.scheduler.submit(job)
        for job in jobs:
            list(job.results())
        first, last = (max(job.times[index] for job in jobs) for index in (0, -1))
        assert steps == 0 or min(job.times[1] for job in jobs) > first, "the streams did not start together"
        return first - started, last - first


class Peer:
    def __init__(self, path, threads, flash_attention):
        self._context = oracles.LlamaCpp(path, threads, CONTEXT, STREAMS, flash_attn_type=flash_attention)

    def logits(self, tokens):
        return self._context.logits(tokens)

    def run(self, prompts, steps):
        self._context.clear()
        length, started = prompts.shape[1], perf_counter()
        entries = [(row, at, token, at == length - 1) for (row, at), token in np.ndenumerate(prompts)]
        tokens = self._context.decode(entries).argmax(axis=1)
        first = perf_counter()
        for at in range(length, length + steps):
            tokens = self._context.decode([(row, at, token, True) for row, token in enumerate(tokens)]).argmax(axis=1)
        return first - started, perf_counter() - first


_side = {}


def _start(kind, *arguments):
    if kind is Peer:
        oracles.llama_cpp()
    _side["idle"], started = resident_megabytes(), perf_counter()
    _side["model"] = kind(*arguments)
    return perf_counter() - started


def _call(method, *arguments):
    return getattr(_side["model"], method)(*arguments)


def _memory():
    return resident_megabytes() - _side["idle"], resident_megabytes()


def type_shares(path):
    sizes = Counter()
    for tensor in GgufFile(path).tensors.values():
        sizes[tensor.type.name] += tensor.nbytes / path.stat().st_size
    return ", ".join(f"{share:.0%} {name}" for name, share in sizes.most_common() if share >= 0.01)


def divergences(path, tokens, *candidates):
    """Each candidate's mean KL divergence from llama.cpp on the same weights, widened to float32."""

    def log_chances(logits):
        return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)

    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        exact = log_chances(oracles.llama_cpp_logits(oracles.quantise(path, Path(folder, "f32.gguf"), "F32"), tokens))
    return [float(np.sum(np.exp(exact) * (exact - log_chances(each)), axis=1).mean()) for each in candidates]


def compare(path, settings):
    random, spawn = np.random.default_rng(0), multiprocessing.get_context("spawn")
    kinds = {"vlm": (Ours,), "llama.cpp": (Peer, 0), "llama.cpp, flash attention": (Peer, 1)}
    works = {
        "prefill": (1, settings.prompt, 0),
        "1 stream": (1, STREAM_PROMPT, settings.steps),
        f"{STREAMS} streams": (STREAMS, STREAM_PROMPT, settings.steps // 2),
    }
    result = {"megabytes": path.stat().st_size / 1e6, "types": type_shares(path), "load_seconds": {}, "speeds": {}}
    with ExitStack() as stack:
        sides = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in kinds}
        for name, (kind, *more) in kinds.items():
            result["load_seconds"][name] = sides[name].submit(_start, kind, path, settings.threads, *more).result()
            sides[name].submit(_call, "run", random.integers(100, 9000, (2, STREAM_PROMPT)), 0).result()
        for _ in range(settings.repeats):
            for work, (streams, length, steps) in works.items():
                prompts = random.integers(100, 9000, (streams, length))
                for name, side in sides.items():
                    prefill, decode = side.submit(_call, "run", prompts, steps).result()
                    speed = streams * steps / decode if steps else length / prefill
                    result["speeds"].setdefault(work, {}).setdefault(name, []).append(speed)
        result["model_and_process_megabytes"] = {name: side.submit(_memory).result() for name, side in sides.items()}
        tokens = sides["vlm"].submit(_call, "tokenize", TEXT).result()
        ours, theirs = (sides[name].submit(_call, "logits", tokens).result() for name in ("vlm", "llama.cpp"))
    result["same_top_token"] = float(np.mean(ours.argmax(axis=1) == theirs.argmax(axis=1)))
    result["divergences"] = divergences(path, tokens, ours, theirs)
    return result


def report(results):
    speeds, sizes = [], []
    for name, result in results.items():
        for work, sides in result["speeds"].items():
            ours, *peers = sides.values()
            peer = max(peers, key=statistics.median)
            ratio = statistics.median(ours) / statistics.median(peer)
            speeds.append([name, work, spread(ours, 0), spread(peer, 0), f"{ratio:.2f}x"])
        size, ((ours, whole), *peers) = result["megabytes"], result["model_and_process_megabytes"].values()
        memory = [round(size), round(ours), f"{ours / size:.2f}x", round(whole), round(min(peers)[0])]
        agreement = [f"{result['same_top_token']:.0%}", " / ".join(f"{each:.1e}" for each in result["divergences"])]
        sizes.append([name, result["types"], *memory, f"{result['load_seconds']['vlm']:.2f} s", *agreement])
    print("\nTokens a second, median (range). llama.cpp has its better attention setting in each row.\n")
    print(table(["File", "Work", "vlm", "llama.cpp", "Ratio"], speeds))
    print("\nResident MB after the runs, above that of the process with its libraries loaded.")
    print("The last two columns compare logits over a short text. KL is from float32, as vlm / llama.cpp.\n")
    memory = ["Size", "vlm", "Over size", "Whole process", "llama.cpp"]
    print(table(["File", "Types", *memory, "Load", "Same top token", "KL"], sizes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", nargs="+", choices=FILES, default=FILES)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--prompt", type=int, default=256, help="tokens of the prefill")
    parser.add_argument("--steps", type=int, default=32, help="tokens of one stream; half as many for each of several")
    parser.add_argument("--prepare", action="store_true", help="only make the files")
    parser.add_argument("--json", type=Path, help="also save every measurement here")
    settings = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    os.environ["VLM_HOME"] = str(FOLDER / "home")
    paths = {name: prepare(name) for name in settings.files}
    if settings.prepare:
        return
    print(f"{machine()}; {settings.threads} threads; kernels: {own_kernels().description}", flush=True)
    results = {name: compare(path, settings) for name, path in paths.items()}
    report(results)
    if settings.json:
        settings.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
