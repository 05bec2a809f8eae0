"""Qwen3.5: most layers mix tokens with a gated delta net, and every few with gated attention."""

import numpy as np

from vlm_pipeline.decoders.gguf.config import size
from vlm_pipeline.decoders.gguf.graph.architectures.base import Architecture, project_out, project_qkv
from vlm_pipeline.decoders.gguf.graph.builder import GraphBuilder
from vlm_pipeline.decoders.gguf.graph.matmul import Target
from vlm_pipeline.errors import ModelError
from vlm_pipeline.kernels.library import domain
from vlm_pipeline.kernels.operators import CONVOLUTION, DELTA_NET, DELTA_STRIP
from vlm_pipeline.runtime.graph import CONTRIB, Value


def _mix(net: GraphBuilder, x: Value, block: str) -> Value:
    is_recurrent = any(name.startswith(f"{block}.ssm_") for name in net.file.tensors)
    return (_delta_net if is_recurrent else _attention)(net, x, block)


def _attention(net: GraphBuilder, x: Value, block: str) -> Value:
    graph, config = net.graph, net.config
    query_size, key_size = 2 * config.heads * config.head_size, config.kv_heads * config.head_size
    paired, keys_and_values = net.split(project_qkv(net, x, block, query_size), [query_size, 2 * key_size])
    # Each head's query is followed by its gate.
    halves = net.split(graph.op("Reshape", paired, [0, 0, config.heads, -1]), [config.head_size] * 2)
    queries, gates = (graph.op("Reshape", half, [0, 0, -1]) for half in halves)
    attended = net.attend(graph.op("Concat", queries, keys_and_values, axis=-1), norms_of=block)
    return project_out(net, graph.op("Mul", attended, graph.op("Sigmoid", gates)), block, x)


def _delta_net(net: GraphBuilder, x: Value, block: str) -> Value:
    graph, file, width = net.graph, net.file, net.config.width
    key_heads, heads = size(file, "ssm.group_count"), size(file, "ssm.time_step_rank")
    key_size, inner = size(file, "ssm.state_size"), size(file, "ssm.inner_size")
    if heads % key_heads or inner % heads:
        raise ModelError(f"{file.path}: its ssm sizes do not fit each other. Convert or download the model again.")
    sizes = [key_heads * key_size, key_heads * key_size, inner]
    layers = net.stored_as(f"{block}.attn_qkv_gate", {f"{block}.attn_qkv": sum(sizes), f"{block}.attn_gate": inner})
    layers |= net.stored_as(f"{block}.ssm_beta_alpha", {f"{block}.ssm_beta": heads, f"{block}.ssm_alpha": heads})
    joined = net.linear(x, width, layers, norm=f"{block}.attn_norm")
    qkv, gates, beta, alpha = net.split(joined, [sum(sizes), inner, heads, heads])
    shape = (heads, inner // heads, key_size)
    is_own = net.target == Target.OWN and not any(each % DELTA_STRIP for each in shape[1:])
    convolved = _convolve(net, qkv, sum(sizes), block, is_own)
    recurrence = _own_recurrence if is_own else _gpu_recurrence if net.target.is_gpu else _recurrence
    mixed = recurrence(net, convolved, alpha, beta, shape, block)
    # The runtime's GatedRMSNorm is one operator, but takes ten times as long on a CPU.
    normed = net.norm(graph.op("Reshape", mixed, [0, 0, heads, -1]), f"{block}.ssm_norm", inner // heads)
    gated = graph.op("Mul", graph.op("Reshape", normed, [0, 0, -1]), graph.contrib("QuickGelu", gates, alpha=1.0))
    return net.linear(gated, inner, {f"{block}.ssm_out": width}, residual=x)


def _convolve(net: GraphBuilder, x: Value, channels: int, block: str, is_own: bool) -> Value:
    taps = size(net.file, "ssm.conv_kernel", least=2)
    kernel = net.tensor(f"{block}.ssm_conv1d.weight", channels, taps).floats()[:, None]
    # GPUs have the operator for channels first only.
    shape, order = ((channels, taps - 1), [0, 2, 1]) if net.target.is_gpu else ((taps - 1, channels), None)
    state, x = net.state(*shape), net.graph.op("Transpose", x, perm=order) if order else x
    if is_own:
        y, after = net.graph.node(CONVOLUTION.name, [x, state, kernel[:, 0].T], 2, domain=domain())
    else:
        settings = {"domain": CONTRIB, "activation": "silu", "channels_last": int(not order)}
        y, after = net.graph.node("CausalConvWithState", [x, kernel, None, state], 2, **settings)
    net.next_state(state, after, *shape)
    return net.graph.op("Transpose", y, perm=order) if order else y


def _own_recurrence(
    net: GraphBuilder, qkv: Value, alpha: Value, beta: Value, shape: tuple[int, int, int], block: str
) -> Value:
    op, state = net.graph.op, net.state(*shape)
    decay = op("Exp", _log_decay(net, alpha, shape[0], block))
    y, after = net.graph.node(DELTA_NET.name, [qkv, state, decay, op("Sigmoid", beta)], 2, domain=domain())
    net.next_state(state, after, *shape)
    return y


def _gpu_recurrence(
    net: GraphBuilder, qkv: Value, alpha: Value, beta: Value, shape: tuple[int, int, int], block: str
) -> Value:
    """The WebGPU plug-in lacks GatedDeltaNet."""
    op, (heads, value_size, key_size) = net.graph.op, shape
    *directions, values = _by_head(net, qkv, shape)
    unit = np.full(key_size, key_size**-0.5, np.float32)
    parts = [op("SimplifiedLayerNormalization", x, unit, axis=-1, epsilon=1e-6 / key_size) for x in directions]
    state = net.state(heads, key_size, value_size)
    gates = _log_decay(net, alpha, heads, block), op("Sigmoid", beta)
    y, after = net.graph.node(
        "LinearAttention",
        [*(op("Reshape", x, [0, 0, -1]) for x in (*parts, values)), state, *gates],
        2,
        domain=CONTRIB,
        q_num_heads=heads,
        kv_num_heads=heads,
        scale=key_size**-0.5,
        update_rule="gated_delta",
    )
    net.next_state(state, after, heads, key_size, value_size)
    return y


def _log_decay(net: GraphBuilder, alpha: Value, heads: int, block: str) -> Value:
    op = net.graph.op
    rate, bias = (net.tensor(f"{block}.{name}", heads).floats() for name in ("ssm_a", "ssm_dt.bias"))
    return op("Mul", op("Softplus", op("Add", alpha, bias)), rate)


def _by_head(net: GraphBuilder, qkv: Value, shape: tuple[int, int, int]) -> list[Value]:
    """Queries, keys and values, each (batch, tokens, heads, size)."""
    (heads, value_size, key_size), key_heads = shape, size(net.file, "ssm.group_count")
    queries, keys, values = net.split(qkv, [key_heads * key_size, key_heads * key_size, heads * value_size])
    if heads > key_heads:
        # In GGUF, value head i goes with key head i % key_heads. The operators would divide.
        queries, keys = (net.graph.op("Tile", each, [1, 1, heads // key_heads]) for each in (queries, keys))
    return [net.graph.op("Reshape", each, [0, 0, heads, -1]) for each in (queries, keys, values)]


def _recurrence(
    net: GraphBuilder, qkv: Value, alpha: Value, beta: Value, shape: tuple[int, int, int], block: str
) -> Value:
    """`shape` is the state's: heads, value size and key size."""
    with np.errstate(all="ignore"):
        a_log = np.log(-net.tensor(f"{block}.ssm_a", shape[0]).floats())  # stored as -exp(a_log)
    bias, state = net.tensor(f"{block}.ssm_dt.bias", shape[0]).floats(), net.state(*shape)
    y, after = net.graph.node(
        "GatedDeltaNet",
        [*_by_head(net, qkv, shape), None, alpha, beta, state, a_log, bias],
        2,
        domain=CONTRIB,
        gate_activation="softplus",
        beta_activation="sigmoid",
        qk_l2_norm=1,
    )
    net.next_state(state, after, *shape)
    return net.graph.op("Reshape", y, [0, 0, -1])


QWEN35 = Architecture(mixer=_mix, feed_forward_norm="post_attention_norm", mrope="interleaved")
