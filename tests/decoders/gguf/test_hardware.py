"""Older x86 processors, emulated. The work is done by this module run as a program."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.models.families.references import BUILDERS
from tests.tiny_gguf import alone_and_batched, open_engine, relative_error, tiny_gguf
from vlm_pipeline.encoders.vision_tower import compiler
from vlm_pipeline.images.reading import read_image
from vlm_pipeline.kernels.library import own_kernels
from vlm_pipeline.models.convert.conversion import convert
from vlm_pipeline.models.loading import open_family
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime.progress import silent
from vlm_pipeline.runtime.sessions import open_session
from vlm_pipeline.samples import SAMPLES

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[3]
QEMU = ["qemu-x86_64", "-U", "OPENBLAS_CORETYPE"]  # a setting for the host would crash NumPy on an older processor
HASWELL = [*QEMU, "-cpu", "Haswell"]
NEHALEM = [*QEMU, "-cpu", "Nehalem"]  # its kernels are exact, like those for VNNI and ARM


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    """A folder with a tiny model of each family."""
    root = tmp_path_factory.mktemp("families")
    for name, build in BUILDERS.items():
        (root / name).mkdir()
        convert(build(tmp_path_factory.mktemp(name)).folder, root / name, "f32", silent)
    return root


def family_in(folder):
    return open_family(folder / "mmproj.gguf", ModelOptions())


def embed(family, session):
    views = family.view(read_image(SAMPLES / "chelsea.png")[:200, 100:260], ImageOptions(detail="low"))
    return session.run(None, family.feeds(family.norm.normalise(views.pixels[0])))[0]


def in_child(work, folder, env=None, emulator=()):
    command = [*emulator, sys.executable, "-m", "tests.decoders.gguf.test_hardware", work.__name__, str(folder)]
    env = os.environ | {"VLM_HOME": str(folder / "home")} | (env or {})
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def multiply_extremes(folder):
    """The largest weights by the largest activations, through each kernel: one row, a few and many."""
    from vlm_pipeline.decoders.gguf.graph.matmul import Blocks, _nbits_matmul
    from vlm_pipeline.encoders.vision_tower.int8 import signed_products_are_exact
    from vlm_pipeline.runtime.graph import Graph

    errors = []
    for bits, size in [(8, 16), (8, 32), (8, 64), (4, 32), (4, 64)]:
        codes = np.resize(np.array([2**bits - 1, 0, 2**bits - 1], np.uint8), 19)
        scales = np.ones((19, 256 // size), np.float32)
        blocks = Blocks(np.tile(codes[:, None, None], (1, 256 // size, size)), bits, scales)
        with Graph(folder / "product.onnx", single_file=True) as graph:
            x = graph.input("x", np.float32, [1, "rows", 256])
            graph.output(_nbits_matmul(graph, x, blocks), "y", [1, "rows", 19])
        session = open_session(folder / "product.onnx", threads=1)
        for rows in (1, 3, 33):
            x = np.resize(np.float32([1, -1]), (1, rows, 1)).repeat(256, axis=2)
            expected = x.sum(axis=2, keepdims=True) * (codes - 2.0 ** (bits - 1))
            errors.append(relative_error(session.run(None, {"x": x})[0], expected))
    return [signed_products_are_exact(folder), errors]


def test_products_do_not_saturate_without_vnni(tmp_path):
    exact, errors = in_child(multiply_extremes, tmp_path, emulator=HASWELL)
    assert not exact, "the emulated CPU should be one whose plain 8-bit products saturate"
    assert max(errors) < 1e-4, errors


def decode(folder):
    engines = [open_engine(path) for path in sorted(folder.glob("*.gguf"))]
    return [own_kernels().description, [alone_and_batched(engine).tolist() for engine in engines]]


@pytest.mark.parametrize(
    ("emulator", "kernels", "bound"),
    [(HASWELL, "avx2", 1e-3), (NEHALEM, "portable, as this processor lacks AVX2", 0.05)],
)
def test_older_processors_decode_alike(own_home, tmp_path, emulator, kernels, bound):
    for kind in (Type.Q4_0, Type.Q8_0):
        tiny_gguf(tmp_path / f"{kind.name}.gguf", kind=kind)
    native, (chosen, logits) = decode(tmp_path)[1], in_child(decode, tmp_path, emulator=emulator)
    assert chosen == kernels
    assert relative_error(np.array(logits), np.array(native)) < bound


def quantise_encoder(folder):
    """The embeddings of the graph that is in the cache, and of the one that this CPU asks for."""
    family = family_in(folder)
    (cached,) = (folder / "home").glob(f"**/encoder-int8/{compiler.GRAPH}")
    stale = embed(family, open_session(cached, threads=1))
    graph = compiler.compile_encoder(family, "int8", silent)
    return [stale.tolist(), embed(family, open_session(graph, threads=1)).tolist()]


@pytest.mark.parametrize("name", ["smolvlm2", "internvl"])
def test_an_int8_encoder_is_compiled_again_for_a_cpu_without_vnni(families, monkeypatch, name):
    monkeypatch.setenv("VLM_HOME", str(families / name / "home"))
    monkeypatch.setenv("VLM_KERNELS", "portable")
    family = family_in(families / name)
    plain = embed(family, open_session(compiler.compile_encoder(family, "fp32", silent), threads=1))
    monkeypatch.setattr(compiler, "signed_products_are_exact", lambda _: True)  # whichever CPU runs the tests
    monkeypatch.setattr(compiler, "MAX_ERROR", np.inf)
    compiler.compile_encoder(family, "int8", silent)
    exact, kept, stale, rebuilt = (
        relative_error(np.array(rows), plain)
        for emulator in (NEHALEM, HASWELL)
        for rows in in_child(quantise_encoder, families / name, emulator=emulator)
    )
    assert exact == kept < 0.02
    assert rebuilt < 0.02 < stale


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](Path(sys.argv[2]))))
