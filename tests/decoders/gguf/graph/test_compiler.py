import os
import shutil
import struct
import tracemalloc

import numpy as np
import pytest

from tests.tiny_gguf import VOCABULARY, relative_error, stepwise_logits, tiny_gguf, write_gguf
from vlm_pipeline.decoders.gguf.graph import compiler
from vlm_pipeline.errors import InputError, ModelError
from vlm_pipeline.gguf_format.reader import GgufFile

DOWN = "blk.0.ffn_down.weight"


@pytest.fixture
def path(tmp_path, own_home):
    return tiny_gguf(tmp_path / "model.gguf")


def compiles(path):
    stages = []
    compiler.compile_decoder(GgufFile(path), progress=lambda stage, _: stages.append(stage))
    return bool(stages)


def logits(engine):
    return stepwise_logits(engine, range(6), 4)


@pytest.mark.parametrize("version", ["GRAPH_VERSION", "__version__", "ort.__version__"])
def test_a_graph_is_compiled_once_for_each_version(path, monkeypatch, version):
    assert compiles(path) and not compiles(path)
    monkeypatch.setattr(f"{compiler.__name__}.{version}", "another")
    assert compiles(path)


def test_a_replaced_file_is_compiled_again_even_with_the_same_size_and_time(path, load):
    before, stat = logits(load(path)), path.stat()
    tiny_gguf(path, tensors={DOWN: np.zeros((64, 128))})
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert path.stat().st_size == stat.st_size
    assert relative_error(logits(load(path)), before) > 0.1


@pytest.mark.parametrize("name", ["decoder.onnx", "decoder.data", "checksums.json"])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: bytes(len(data)), None])
def test_a_damaged_graph_is_compiled_again(path, load, name, damage):
    engine = load(path)
    before, target = logits(engine), engine.runner.cpu.graph.with_name(name)
    engine.close()
    if damage:
        target.write_bytes(damage(target.read_bytes()))
    else:
        target.unlink()
    np.testing.assert_array_equal(logits(load(path)), before)


def write_sparse_model(path, rows, last_row):
    """Its tied embeddings come last in the file, so that they can be lengthened with a hole."""
    small = GgufFile(tiny_gguf(path.with_name("small.gguf"), width=len(last_row), tensors={"output.weight": None}))
    tensors = {name: tensor.floats() for name, tensor in reversed(small.tensors.items())}
    write_gguf(path, "llama", small.metadata | {"general.architecture": None}, tensors)
    table, shapes = GgufFile(path).tensor("token_embd.weight"), (VOCABULARY, rows)
    before, after = (b"token_embd.weight" + struct.pack("<IQQ", 2, len(last_row), count) for count in shapes)
    path.write_bytes(path.read_bytes().replace(before, after))
    with path.open("rb+") as file:
        file.seek(table.offset + (rows - 1) * table.row_bytes)
        file.write(last_row.tobytes())


@pytest.mark.full
def test_a_file_over_2_gib_compiles_in_little_memory_and_runs(path, load):
    rows, last_row = 530_000, np.random.default_rng(2).standard_normal(1024, np.float32)
    write_sparse_model(path, rows, last_row)
    tracemalloc.start()
    graph = compiler.compile_decoder(GgufFile(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert min(path.stat().st_size, graph.with_suffix(".data").stat().st_size) > 2 << 30 > 6 * peak
    engine = load(path)
    np.testing.assert_array_equal(engine.runner.embed(np.array([rows - 1]))[0], last_row)
    hidden, scores = engine.runner.step(0, last_row[None, None], np.zeros((1, 1, 3), np.int64))
    assert scores[0, 0, -1] == pytest.approx(hidden[0, 0] @ last_row, rel=1e-4)
    shutil.rmtree(path.parent)


def write_adapter(path, name=DOWN, architecture="llama", kind="lora"):
    random = np.random.default_rng(1)
    down, up = random.standard_normal((4, 128)) / 10, random.standard_normal((64, 4)) / 10
    metadata = {"adapter.type": kind, "adapter.lora.alpha": 8.0}
    write_gguf(path, architecture, metadata, {f"{name}.lora_a": down, f"{name}.lora_b": up})
    return up @ down * 8 / 4


def test_an_adapter_equals_merged_weights_and_one_graph_serves_every_scale(path, load):
    adapter, graphs = path.with_name("lora.gguf"), set()
    change = write_adapter(adapter)
    for scale in (1.0, -0.5):
        merged = {DOWN: GgufFile(path).tensor(DOWN).floats() + scale * change}
        expected = logits(load(tiny_gguf(path.with_name(f"{scale}.gguf"), tensors=merged)))
        engine = load(path, lora=adapter, lora_scale=scale)
        assert relative_error(logits(engine), expected) < 1e-5
        graphs.add((engine.runner.cpu.graph, engine.runner.cpu.graph.stat().st_mtime_ns))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"kind": "control"}, "not a LoRA adapter"),
        ({"architecture": "qwen2"}, "adapts qwen2"),
        ({"name": "blk.7.ffn_down.weight"}, "adapts blk.7"),
        ({"name": "blk.0.ffn_up.weight"}, "has shape"),
    ],
)
def test_an_adapter_that_does_not_fit(path, load, changes, named):
    write_adapter(path.with_name("lora.gguf"), **changes)
    with pytest.raises(ModelError, match=named):
        load(path, lora=path.with_name("lora.gguf"))


def test_a_scale_needs_an_adapter(path, load):
    with pytest.raises(InputError, match="needs an adapter"):
        load(path, lora_scale=0.5)
