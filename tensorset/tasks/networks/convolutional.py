"""Convolutional networks other than the ResNets: torchvision's, and TVM's DCGAN generator."""

from functools import partial

from tensorset.tasks.graph import layers
from tensorset.tasks.graph.node import Node, variable, weight
from tensorset.tasks.networks import blocks
from tensorset.tasks.networks.blocks import activate, classifier, conv, flatten, linear, pool
from tensorset.tasks.operators.kinds import ShapeError

# Expansion, channels, blocks, first stride.
_MOBILENET_V2 = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
_MOBILENET_V2 += [(6, 160, 3, 2), (6, 320, 1, 1)]

# The large model. Kernel, inner channels, channels, stride, channels of the squeeze.
_MOBILENET_V3 = {
    "relu": [
        *((3, 16, 16, 1, 0), (3, 64, 24, 2, 0), (3, 72, 24, 1, 0)),
        *((5, 72, 40, 2, 24), (5, 120, 40, 1, 32), (5, 120, 40, 1, 32)),
    ],
    "hard_swish": [
        *((3, 240, 80, 2, 0), (3, 200, 80, 1, 0), (3, 184, 80, 1, 0), (3, 184, 80, 1, 0)),
        *((3, 480, 112, 1, 120), (3, 672, 112, 1, 168)),
        *((5, 672, 160, 2, 168), (5, 960, 160, 1, 240), (5, 960, 160, 1, 240)),
    ],
}

_conv_relu = partial(conv, act="relu")


def mobilenet_v2(batch: int, size: int) -> Node:
    x = conv(variable(batch, 3, size, size), 32, 3, 2, act="relu6")
    for expansion, channels, count, stride in _MOBILENET_V2:
        for block in range(count):
            y = _expanded(x, x.shape[1] * expansion, 3, 1 if block else stride, "relu6")
            y = conv(y, channels)
            x = x + y if block else y
    return classifier(conv(x, 1280, act="relu6"))


def mobilenet_v3(batch: int, size: int) -> Node:
    x = conv(variable(batch, 3, size, size), 16, 3, 2, act="hard_swish")
    for act, rows in _MOBILENET_V3.items():
        for kernel, inner, channels, stride, squeezed in rows:
            y = _expanded(x, inner, kernel, stride, act)
            if squeezed:
                summary = _conv_relu(blocks.global_average(y), squeezed)
                y = conv(summary, inner, act="hard_sigmoid") * y
            y = conv(y, channels)
            x = y + x if stride == 1 and channels == x.shape[1] else y
    x = flatten(blocks.global_average(conv(x, 960, act="hard_swish")))
    return linear(linear(x, 1280, "hard_swish"), 1000)


def _expanded(x: Node, inner: int, kernel: int, stride: int, act: str) -> Node:
    if inner != x.shape[1]:
        x = conv(x, inner, act=act)
    return conv(x, inner, kernel, stride, groups=inner, act=act)


def vgg_16(batch: int, size: int) -> Node:
    x = variable(batch, 3, size, size)
    for filters, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(count):
            x = _conv_relu(x, filters, 3)
        x = pool(x, "max", 2, 2)
    return linear(linear(linear(flatten(x), 4096, "relu"), 4096, "relu"), 1000)


def densenet_121(batch: int, size: int) -> Node:
    def normalized(x: Node) -> Node:
        return activate(blocks.scale_and_shift(x), "relu")

    def unbiased(x: Node, filters: int, kernel: int) -> Node:
        return blocks.bare_conv(x, filters, blocks.window(x, kernel, 1, None))

    x = pool(_conv_relu(variable(batch, 3, size, size), 64, 7, 2), "max", 3, 2, 1)
    for stage, depth in enumerate((6, 12, 24, 16)):
        if stage:
            x = pool(unbiased(x, x.shape[1] // 2, 1), "mean", 2, 2)
        features = [x]
        for _ in range(depth):
            y = _conv_relu(normalized(layers.concat(features, 1)), 128)
            features.append(unbiased(y, 32, 3))
        x = normalized(layers.concat(features, 1))
    return classifier(x)


def inception_v3(batch: int, size: int) -> Node:
    def chain(x: Node, *steps: tuple[int, blocks.PerAxis]) -> Node:
        for filters, kernel in steps:
            x = _conv_relu(x, filters, kernel)
        return x

    def mixed(x: Node, direct: int, pooled: int, *branches: Node) -> Node:
        averaged = _conv_relu(pool(x, "mean", 3, 1, 1), pooled)
        return layers.concat([_conv_relu(x, direct), *branches, averaged], 1)

    def halved(x: Node, *branches: tuple[Node, int]) -> Node:
        strided = [_conv_relu(y, filters, 3, 2, 0) for y, filters in branches]
        return layers.concat([*strided, pool(x, "max", 3, 2)], 1)

    x = _conv_relu(_conv_relu(variable(batch, 3, size, size), 32, 3, 2, 0), 32, 3, 1, 0)
    x = pool(_conv_relu(x, 64, 3), "max", 3, 2)
    x = pool(_conv_relu(_conv_relu(x, 80), 192, 3, 1, 0), "max", 3, 2)
    for pooled in (32, 64, 64):
        x = mixed(x, 64, pooled, chain(x, (48, 1), (64, 5)), chain(x, (64, 1), (96, 3), (96, 3)))
    x = halved(x, (x, 384), (chain(x, (64, 1), (96, 3)), 96))
    row, column = (1, 7), (7, 1)
    for n in (128, 160, 160, 192):
        short = chain(x, (n, 1), (n, row), (192, column))
        long = chain(x, (n, 1), (n, column), (n, row), (n, column), (192, row))
        x = mixed(x, 192, 192, short, long)
    x = halved(x, (chain(x, (192, 1)), 320), (chain(x, (192, 1), (192, row), (192, column)), 192))
    for _ in range(2):
        stems = chain(x, (384, 1)), chain(x, (448, 1), (384, 3))
        x = mixed(x, 320, 192, *(_conv_relu(y, 384, k) for y in stems for k in ((1, 3), (3, 1))))
    return classifier(x)


def dcgan(batch: int, size: int) -> Node:
    def doubled(x: Node, filters: int) -> Node:
        return blocks.bare_conv_transpose(x, filters, blocks.window(x, 4, 2, 1))

    if size % 16:
        raise ShapeError("its size must be a multiple of 16")
    side = size // 16
    x = linear(variable(batch, 100), side * side * 1024, "relu", bias=False)
    x = layers.transpose(layers.reshape(x, batch, side, side, 1024), 0, 3, 1, 2)
    for filters in (512, 256, 128):
        x = activate(blocks.scale_and_shift(doubled(x, filters)), "relu")
    return activate(doubled(x, 3), "tanh")


def convnext_tiny(batch: int, size: int) -> Node:
    def normalized(x: Node) -> Node:
        return blocks.scale_and_shift(layers.normalize(x, 1, epsilon=1e-6))

    x = normalized(conv(variable(batch, 3, size, size), 96, 4, 4, 0))
    for width, depth in ((96, 3), (192, 3), (384, 9), (768, 3)):
        if width != x.shape[1]:
            x = conv(normalized(x), width, 2, 2, 0)
        for _ in range(depth):
            y = layers.transpose(normalized(conv(x, width, 7, groups=width)), 0, 2, 3, 1)
            y = linear(linear(y, 4 * width, "gelu"), width) * weight(width)
            x = layers.transpose(y, 0, 3, 1, 2) + x
    return linear(blocks.layer_norm(flatten(blocks.global_average(x)), 1e-6), 1000)
