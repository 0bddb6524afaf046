"""The U-Net of Stable Diffusion 1.5: one denoising step, conditioned on 77 text tokens."""

from fractions import Fraction

from tensorset.tasks.graph import layers
from tensorset.tasks.graph.node import Node, apply, variable
from tensorset.tasks.networks import blocks
from tensorset.tasks.networks.blocks import activate, conv, group_norm, layer_norm, linear
from tensorset.tasks.operators.indexing import Sampling, resize_nearest
from tensorset.tasks.operators.kinds import ShapeError

_WIDTHS = (320, 640, 1280, 1280)
_HEADS = 8


def unet(batch: int, size: int) -> Node:
    if size % 8:
        raise ShapeError("its size must be a multiple of 8")
    time = linear(linear(variable(batch, 320), 1280, "silu"), 1280, "silu")
    text = variable(batch, 77, 768)
    deepest = len(_WIDTHS) - 1

    def block(x: Node, level: int) -> Node:
        x = _residual(x, _WIDTHS[level], time)
        return x if level == deepest else _transformer(x, text)

    skips = [conv(variable(batch, 4, size, size), _WIDTHS[0], 3)]
    for level, width in enumerate(_WIDTHS):
        for _ in range(2):
            skips.append(block(skips[-1], level))
        if level < deepest:
            skips.append(conv(skips[-1], width, 3, 2))
    x = block(_transformer(block(skips[-1], deepest), text), deepest)
    for level in range(deepest, -1, -1):
        for _ in range(3):
            x = block(layers.concat([x, skips.pop()], 1), level)
        if level:
            doubled = Sampling(2 * x.shape[2], Fraction(1, 2))
            x = apply(resize_nearest, x, axes=(2, 3), samplings=(doubled, doubled))
            x = conv(x, _WIDTHS[level], 3)
    return conv(activate(group_norm(x), "silu"), 4, 3)


def _residual(x: Node, width: int, time: Node) -> Node:
    y = conv(activate(group_norm(x), "silu"), width, 3)
    y = y + layers.reshape(linear(time, width), -1, width, 1, 1)
    y = conv(activate(group_norm(y), "silu"), width, 3)
    return y + (x if x.shape == y.shape else conv(x, width))


def _transformer(x: Node, text: Node) -> Node:
    width = x.shape[1]
    y = blocks.to_tokens(conv(group_norm(x, epsilon=1e-6), width))
    normalized = layer_norm(y)
    y = blocks.attention(normalized, normalized, _HEADS, bias=False) + y
    y = blocks.attention(layer_norm(y), text, _HEADS, bias=False) + y
    both = linear(layer_norm(y), 8 * width)
    gate = activate(layers.part(both, 2, 4 * width, 8 * width), "gelu")
    y = linear(layers.part(both, 2, 0, 4 * width) * gate, width) + y
    return conv(layers.reshape(layers.transpose(y, 0, 2, 1), *x.shape), width) + x
