"""Damaged and unsuitable files get one line that names the trouble."""

import os
import random
import re
import struct
import tracemalloc

import numpy as np
import pytest

from tests.tiny_gguf import VOCABULARY, stepwise_logits, tiny_gguf, write_gguf
from vlm_pipeline.errors import InputError, ModelError, VlmError
from vlm_pipeline.gguf_format import reader as reader
from vlm_pipeline.gguf_format.reader import GgufFile

ROUNDS = 80


@pytest.fixture
def path(tmp_path):
    return tiny_gguf(tmp_path / "model.gguf")


def overwrite(path, at, data):
    with path.open("rb+") as file:
        file.seek(at)
        file.write(data)


def header_size(path):
    return min(tensor.offset for tensor in GgufFile(path).tensors.values())


@pytest.mark.parametrize(
    ("at", "data", "named"),
    [
        (0, b"PK\3\4", "magic"),
        (4, struct.pack("<I", 4), "version 4"),
        (8, struct.pack("<Q", 2**60), "tensor count"),
        (8, struct.pack("<Q", reader.MAX_ENTRIES + 1), "tensor count"),
        (16, struct.pack("<Q", reader.MAX_ENTRIES + 1), "metadata count"),
        (24, struct.pack("<Q", reader.MAX_HEADER_BYTES), "string's length"),
    ],
)
def test_absurd_headers(path, at, data, named):
    os.truncate(path, 4 * reader.MAX_HEADER_BYTES)  # sparse: in a large file, large counts would fit
    overwrite(path, at, data)
    with pytest.raises(ModelError, match=named):
        GgufFile(path)


def test_an_absurd_array_length(path):
    key = b"tokenizer.ggml.token_type"
    overwrite(path, path.read_bytes().index(key) + len(key) + 8, struct.pack("<Q", reader.MAX_ARRAY_LENGTH + 1))
    os.truncate(path, reader.MAX_HEADER_BYTES)
    with pytest.raises(ModelError, match="array count"):
        GgufFile(path)


def test_a_file_cut_off_anywhere(path):
    for size in [path.stat().st_size - 64, *range(header_size(path), 3, -97)]:
        os.truncate(path, size)
        with pytest.raises(ModelError, match="cut off"):
            GgufFile(path)


def test_what_is_not_a_file(tmp_path):
    (tmp_path / "empty.gguf").touch()
    for name in ("", "absent.gguf", "empty.gguf"):
        with pytest.raises(ModelError, match=re.escape(str(tmp_path / name))):
            GgufFile(tmp_path / name)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architecture": "mamba"}, "architecture 'mamba'"),
        ({"architecture": "clip"}, "mmproj"),
        ({"tensors": {"blk.1.ffn_down.weight": None}}, "blk.1.ffn_down.weight is missing"),
        ({"tensors": {"blk.0.attn_k.weight": np.zeros((8, 64))}}, "blk.0.attn_k.weight has shape"),
        ({"tensors": {"blk.0.attn_q.scale": np.ones(1)}}, "blk.0.attn_q.scale' has no place"),
        ({"tensors": {"output.weight": None, "token_embd.weight": np.ones((VOCABULARY - 1, 64))}}, "more tokens"),
        ({"metadata": {"llama.block_count": None}}, "block_count is missing"),
        ({"metadata": {"llama.block_count": "2"}}, "block_count is not of type"),
        ({"metadata": {"llama.block_count": 2**24}}, "attn_norm.weight is missing"),
        ({"metadata": {"llama.context_length": 2**24 + 1}}, "absurd"),
        ({"metadata": {"llama.nextn_predict_layers": 2}}, "absurd"),
        ({"metadata": {"llama.n_deepstack_layers": 2**24}}, "absurd"),
        ({"metadata": {"llama.attention.layer_norm_rms_epsilon": float("nan")}}, "absurd"),
        ({"metadata": {"llama.attention.head_count_kv": 3}}, "4 heads on 3"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "longrope"),
        ({"metadata": {"tokenizer.ggml.model": "bert"}}, "bert"),
        ({"metadata": {"llama.expert_count": 8}}, "mixture of experts"),
        ({"metadata": {"split.count": 2}}, "one part of a split model"),
        ({"architecture": "qwen35", "metadata": {"qwen35.ssm.group_count": 3}}, "ssm sizes"),
    ],
)
def test_unsuitable_contents(tmp_path, load, changes, named):
    with pytest.raises(ModelError, match=named):
        load(tiny_gguf(tmp_path / "model.gguf", **changes))


def test_a_split_file(path, load):
    whole = GgufFile(path)
    tensors = [(name, tensor.floats()) for name, tensor in whole.tensors.items()]
    metadata = whole.metadata | {"general.architecture": None, "split.count": 2}
    first = write_gguf(path.with_name("a-00001-of-00002.gguf"), "llama", metadata, dict(tensors[9:]))
    with pytest.raises(ModelError, match="a-00002-of-00002"):
        GgufFile(first)
    write_gguf(path.with_name("a-00002-of-00002.gguf"), "llama", {}, dict(tensors[:9]))
    np.testing.assert_array_equal(*(stepwise_logits(load(each), range(5), 4) for each in (first, path)))


def test_a_file_that_shrinks_while_loaded(path, load):
    engine = load(path)
    os.truncate(path, 100)
    with pytest.raises(VlmError, match="cut off while in use"):
        engine.runner.embed(np.array([5]))


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_mutated_headers_run_or_are_refused(tmp_path, load, architecture):
    path = tiny_gguf(tmp_path / "model.gguf", architecture)
    load(path)  # so that imports are not counted below
    header, choose, refused = path.read_bytes()[: header_size(path)], random.Random(0), 0
    # The vocabulary is most of the header and the least of its structure.
    places = [*range(header.index(b"tokenizer.ggml.tokens") + 60), *range(header.index(b"token_embd"), len(header))]
    places = [at for at in places if header[at] < ord(".")]
    for _ in range(ROUNDS):
        overwrite(path, 0, header)
        overwrite(path, choose.choice(places), choose.choice([b"\0", b"\1", b"\n", b"\xff", b"\xff\xff\xff"]))
        tracemalloc.start()
        try:
            with np.errstate(all="ignore"):
                stepwise_logits(engine := load(path), range(3), 2)
            engine.close()
        except InputError as error:
            refused += 1
            assert "\n" not in str(error)
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < 32 << 20
    assert refused > ROUNDS // 3
