"""ONNX's matrix products, and attention."""

from __future__ import annotations

import math
from collections import Counter
from functools import partial, reduce

import onnx

from tensorset.tasks.graph import layers
from tensorset.tasks.graph.constants import counting, literal
from tensorset.tasks.graph.node import Node, apply, pointwise
from tensorset.tasks.onnx.arithmetic import combine
from tensorset.tasks.onnx.call import Call, Converter
from tensorset.tasks.onnx.model import MAX_RANK
from tensorset.tasks.operators import movement, products
from tensorset.tasks.operators.indexing import gather
from tensorset.tasks.operators.kinds import ShapeError

_ELLIPSIS_LABELS = "".join(map(chr, range(0x3B1, 0x3B1 + MAX_RANK)))  # no equation has Greek


def _matmul(call: Call) -> Node:
    a, b = call.all()
    left = layers.reshape(a, 1, -1) if a.rank == 1 else a
    if b.rank == 1:
        result = layers.matmul(left, layers.reshape(b, 1, -1), transpose_b=True)
    else:
        result = layers.matmul(left, b)
    *batch, rows, columns = result.shape
    return layers.reshape(result, *batch, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1))


def _gemm(call: Call) -> Node:
    transpose_a, transpose_b = (bool(call.attribute(name, 0)) for name in ("transA", "transB"))
    a, b = call[0], call[1]
    if a.rank == 1:
        x = layers.reshape(layers.matmul(layers.reshape(a, 1, -1), b, transpose_b), -1)
    else:
        x = apply(products.matmul, a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    alpha, beta, bias = call.attribute("alpha", 1), call.attribute("beta", 1), call.optional(2)
    x = x if alpha == 1 else x * alpha
    if bias is None or beta == 0:
        return x
    return x + (bias if beta == 1 else bias * beta)


def _einsum(call: Call) -> Node:
    operands = call.all()
    terms, arrow, result = call.attribute("equation").replace(" ", "").partition("->")
    labels = []
    for term, operand in zip(terms.split(","), operands, strict=True):
        elided = max(operand.rank - len(term.replace("...", "")), 0)
        labels.append(term.replace("...", _ELLIPSIS_LABELS[:elided][::-1]))
        if len(labels[-1]) != operand.rank:
            raise ShapeError(f"{term} does not fit {list(operand.shape)}")
    counts = Counter("".join(labels))
    ellipsis = "".join(label for label in _ELLIPSIS_LABELS[::-1] if label in counts)
    if not arrow:
        result = "..." + "".join(sorted(c for c in counts if counts[c] == 1 and c not in ellipsis))
    result = result.replace("...", ellipsis)
    while len(operands) > 2:  # two at a time, or the work would be the product of all extents
        later = "".join(labels[2:]) + result
        kept = "".join(dict.fromkeys(c for c in labels[0] + labels[1] if c in later))
        operands[:2] = [apply(products.einsum, *operands[:2], labels=(*labels[:2],), result=kept)]
        labels[:2] = [kept]
    return apply(products.einsum, *operands, labels=tuple(labels), result=result)


def _attention(call: Call) -> list[Node]:
    call.choice("softmax_precision", onnx.TensorProto.FLOAT)
    query, key, value = call[0], call[1], call[2]
    heads, key_heads = call.attribute("q_num_heads"), call.attribute("kv_num_heads")
    if query.rank == 3:
        query = layers.split_heads(query, heads)
        key, value = layers.split_heads(key, key_heads), layers.split_heads(value, key_heads)
    past_key, past_value = call.optional(4), call.optional(5)
    past = past_key.shape[2] if past_key else 0
    if past_key and past_value and past:
        key, value = layers.concat([past_key, key], 2), layers.concat([past_value, value], 2)
    scale = literal(call.attribute("scale", query.shape[3] ** -0.5), "float32")
    scores = combine("*", layers.grouped_matmul(query, key, transpose_b=True), scale)
    cap = call.attribute("softcap", 0)
    capped = pointwise("tanh", scores / cap) * cap if cap > 0 else scores
    masked = _masked(call, capped, past)
    shares = layers.softmax(masked, -1)
    # A row that is masked altogether attends to nothing.
    if call.optional(3) or call.optional(6) or call.attribute("left_window_size", -1) >= 0:
        shares = pointwise("select", pointwise("is_nan", shares), 0, shares)
    result = layers.grouped_matmul(shares, value)
    shown = (scores, capped, masked, shares)[call.choice("qk_matmul_output_mode", 0, 1, 2, 3)]
    return [layers.join_heads(result) if call[0].rank == 3 else result, key, value, shown]


def _masked(call: Call, scores: Node, past: int) -> Node:
    *_, queries, keys = scores.shape
    if mask := call.optional(3):
        if mask.dtype == "bool":
            mask = pointwise("select", mask, 0, -math.inf)
        if (missing := keys - mask.shape[-1]) and call.opset >= 24:
            amounts = {"axes": (mask.rank - 1,), "before": (0,), "after": (missing,)}
            mask = apply(movement.pad, mask, **amounts, mode="constant", value=-math.inf)
        scores += mask
    key, query = counting(keys), layers.reshape(counting(queries), queries, 1)
    conditions = []
    if lengths := call.optional(6):
        lengths = layers.reshape(lengths, -1, 1, 1, 1)
        conditions.append(pointwise("<", key, lengths))
    query += lengths - queries if lengths else past
    ahead = 0 if call.attribute("is_causal", 0) else -1
    for limit in (ahead, call.attribute("right_window_size", -1)):
        if limit >= 0:
            conditions.append(pointwise("<=", key, query + limit))
    if (behind := call.attribute("left_window_size", -1)) >= 0:
        conditions.append(pointwise("<=", query - behind, key))
    if conditions:
        scores += pointwise("select", reduce(partial(pointwise, "and"), conditions), 0, -math.inf)
    return scores


def _rotary_embedding(call: Call) -> Node:
    x, cos, sin, positions = call[0], call[1], call[2], call.optional(3)
    heads = call.attribute("num_heads")
    if positions:
        cos, sin = (apply(gather, table, positions, axis=0) for table in (cos, sin))
    head_axis = 2 if x.rank == 3 else 1
    x = layers.reshape(x, *x.shape[:2], heads, -1) if x.rank == 3 else x
    shape = [*cos.shape[:head_axis], 1, *cos.shape[head_axis:]]
    cos, sin = layers.reshape(cos, *shape), layers.reshape(sin, *shape)
    width = call.attribute("rotary_embedding_dim", 0) or x.shape[3]
    interleaved = call.attribute("interleaved", 0)
    if interleaved:
        real, imaginary = layers.part(x, 3, 0, width, 2), layers.part(x, 3, 1, width, 2)
    else:
        real, imaginary = layers.part(x, 3, 0, width // 2), layers.part(x, 3, width // 2, width)
    parts = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    if interleaved:
        pairs = layers.concat([layers.reshape(part, *part.shape, 1) for part in parts], 4)
        parts = [layers.reshape(pairs, *x.shape[:3], width)]
    if width < x.shape[3]:
        parts.append(layers.part(x, 3, width, x.shape[3]))
    return layers.reshape(layers.concat(parts, 3), *call[0].shape)


CONVERTERS: dict[str, Converter] = {
    "Attention": _attention,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "RotaryEmbedding": _rotary_embedding,
}
