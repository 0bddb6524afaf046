"""ONNX's convolutions, pools and resizing."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import partial

import numpy as np

from tensorset.tasks.graph import layers
from tensorset.tasks.graph.node import Node, apply, pointwise
from tensorset.tasks.onnx.call import Call, Converter, UnsupportedError, checked_axes
from tensorset.tasks.operators import convolution, movement, pooling
from tensorset.tasks.operators.indexing import Sampling, interpolate, resize_nearest
from tensorset.tasks.operators.kinds import Shape, ShapeError
from tensorset.tasks.operators.windows import Window

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")
_HALF = Fraction(1, 2)
_MAX_SCALE_DENOMINATOR = 4096


def _window(call: Call, kernel: Shape) -> Window:
    rank = len(kernel)
    strides, dilations = (call.attribute(name) or (1,) * rank for name in ("strides", "dilations"))
    pads = call.attribute("pads") or (0,) * 2 * rank
    if call.choice("auto_pad", *_AUTO_PADS) == "VALID":
        pads = (0,) * 2 * rank
    window = Window(kernel, strides, pads[:rank], pads[rank:], dilations)
    window.check(call[0].shape[2:])
    return window


def _shared_out(call: Call, window: Window, totals: list[int]) -> Window:
    """With `totals` of padding. An odd element goes at the end only for SAME_UPPER."""
    halves = tuple(total // 2 for total in totals)
    rests = tuple(total - total // 2 for total in totals)
    if call.attribute("auto_pad") == "SAME_UPPER":
        return window._replace(before=halves, after=rests)
    return window._replace(before=rests, after=halves)


def _sliding_window(call: Call, kernel: Shape) -> Window:
    window = _window(call, kernel)
    if not call.attribute("auto_pad", "").startswith("SAME"):
        return window
    axes = zip(call[0].shape[2:], window.strides, window.spans)
    totals = [max((-(-n // stride) - 1) * stride + span - n, 0) for n, stride, span in axes]
    return _shared_out(call, window, totals)


def _with_bias(call: Call, x: Node) -> Node:
    bias = call.optional(2)
    return x + layers.per_channel(bias, x) if bias else x


def _conv(call: Call) -> Node:
    call.ignore("kernel_shape")  # the weights have it
    x, window = call[0], _sliding_window(call, call[1].shape[2:])
    if x.operator is movement.pad and _pads_images_with_zeros(x):
        before, after = list(window.before), list(window.after)
        for axis, first, last in zip(x.params["axes"], x.params["before"], x.params["after"]):
            before[axis - 2] += first
            after[axis - 2] += last
        x, window = x.inputs[0], window._replace(before=tuple(before), after=tuple(after))
    groups = call.attribute("group", 1)
    return _with_bias(call, apply(convolution.conv, x, call[1], window=window, groups=groups))


def _pads_images_with_zeros(pad: Node) -> bool:
    zeros = pad.params["mode"] == "constant" and pad.params["value"] == 0
    return bool(zeros and min(pad.params["axes"]) > 1)


def _conv_transpose(call: Call) -> Node:
    call.ignore("kernel_shape")
    x, window = call[0], _window(call, call[1].shape[2:])
    extents, rank = x.shape[2:], x.rank - 2
    extra = call.attribute("output_padding") or (0,) * rank
    wanted = call.attribute("output_shape")
    if not wanted and call.attribute("auto_pad", "").startswith("SAME"):
        wanted = [extent * stride for extent, stride in zip(extents, window.strides)]
    if wanted:
        axes = zip(extents, window.strides, window.spans, extra, wanted[-rank:])
        totals = [(n - 1) * stride + span + more - size for n, stride, span, more, size in axes]
        if min(totals) < 0 and not call.attribute("output_shape"):
            raise UnsupportedError("SAME padding with a kernel smaller than its stride")
        window = _shared_out(call, window, [max(total, 0) for total in totals])
        extra = [more - min(total, 0) for more, total in zip(extra, totals)]
    window = window._replace(after=tuple(a - e for a, e in zip(window.after, extra, strict=True)))
    groups = call.attribute("group", 1)
    result = apply(convolution.conv_transpose, x, call[1], window=window, groups=groups)
    return _with_bias(call, result)


def _pool(reducer: str, call: Call, x: Node | None = None) -> Node:
    call.ignore("storage_order")  # it concerns the indices, which are unsupported
    window = _sliding_window(call, call.attribute("kernel_shape"))
    ceil = bool(call.attribute("ceil_mode", 0))
    count_padding = bool(call.attribute("count_include_pad", 0))
    return apply(
        pooling.pool,
        x or call[0],
        reducer=reducer,
        window=window,
        ceil=ceil,
        count_padding=count_padding,
    )


def _lp_pool(call: Call) -> Node:
    p = call.attribute("p", 2)
    total = _pool("sum", call, pointwise("pow", pointwise("abs", call[0]), p))
    return pointwise("pow", total, 1 / p)


def _global_pool(reducer: str, call: Call) -> Node:
    return apply(pooling.global_pool, call[0], reducer=reducer)


def _local_response(call: Call) -> Node:
    x, size = call[0], call.attribute("size")
    window = Window((size, 1), (1, 1), ((size - 1) // 2, 0), (size // 2, 0), (1, 1))
    squares = layers.reshape(x * x, x.shape[0], 1, x.shape[1], -1)
    total = layers.reshape(apply(pooling.pool, squares, reducer="sum", window=window), *x.shape)
    base = total * (call.attribute("alpha", 1e-4) / size) + call.attribute("bias", 1.0)
    return x / pointwise("pow", base, call.attribute("beta", 0.75))


def _resize(call: Call) -> Node:
    x, mode = call[0], call.choice("mode", "nearest", "linear", "cubic")
    call.choice("antialias", 0)
    call.choice("exclude_outside", 0)
    call.ignore("extrapolation_value", 1)  # with the region, they are for tf_crop_and_resize
    cubic = call.attribute("cubic_coeff_a", -0.75)
    # Before opset 11 there was one way to place and to round coordinates.
    early = call.opset < 11
    placing = call.attribute(
        "coordinate_transformation_mode", "asymmetric" if early else "half_pixel"
    )
    rounding = call.attribute("nearest_mode", "floor" if early else "round_prefer_floor")
    samplings = {}
    for axis, (scale, extent) in sorted(_scales(call).items()):
        sampling = _sampling(placing, x.shape[axis], scale, extent)
        if sampling != Sampling(x.shape[axis], Fraction(1)):
            samplings[axis] = sampling
    if mode == "nearest" and samplings:
        shift = (
            _HALF
            * {"floor": 0, "ceil": 0, "round_prefer_floor": -1, "round_prefer_ceil": 1}[rounding]
        )
        shifted = tuple(s._replace(start=s.start + shift) for s in samplings.values())
        round_up = rounding in ("ceil", "round_prefer_floor")
        return apply(resize_nearest, x, axes=tuple(samplings), samplings=shifted, round_up=round_up)
    for axis, sampling in samplings.items():
        coefficient = cubic if mode == "cubic" else None
        x = apply(interpolate, x, axes=(axis,), sampling=sampling, cubic=coefficient)
    return x


def _scales(call: Call) -> dict[int, tuple[Fraction, int]]:
    """The scale and the new extent of each axis."""
    shape = call[0].shape
    axes = checked_axes(call.attribute("axes") or range(len(shape)), len(shape))
    policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if sizes := call.numbers("sizes", 3):
        call.ignore(2)
        scales = [Fraction(size, shape[axis]) for axis, size in zip(axes, sizes, strict=True)]
        if policy != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * len(axes)
        return {a: (s, math.floor(s * shape[a] + _HALF)) for a, s in zip(axes, scales)}
    factors = call.numbers("scales", 1 if call.opset < 11 else 2) or ()
    if len(factors) != len(axes) or min(factors) <= 0:
        raise ShapeError(f"cannot resize {list(shape)} by {list(factors)}")
    return {
        axis: (_exact(factor), int(np.float32(factor) * np.float32(shape[axis])))
        for axis, factor in zip(axes, factors)
    }


def _exact(scale: float) -> Fraction:
    """The fraction that a float32 such as 0.6 stands for."""
    fraction = Fraction(scale).limit_denominator(_MAX_SCALE_DENOMINATOR)
    if not math.isclose(fraction, scale, rel_tol=1e-6):
        raise UnsupportedError(f"the scale {scale}")
    return fraction


def _sampling(placing: str, source: int, scale: Fraction, extent: int) -> Sampling:
    centred = _HALF / scale - _HALF
    match placing:
        case "asymmetric":
            return Sampling(extent, 1 / scale)
        case "align_corners":
            return Sampling(extent, Fraction(source - 1, max(extent - 1, 1)))
        case "pytorch_half_pixel" if extent == 1:
            return Sampling(1, Fraction(0))
        case "half_pixel" | "pytorch_half_pixel":
            return Sampling(extent, 1 / scale, centred)
        case "half_pixel_symmetric":
            return Sampling(extent, 1 / scale, centred + (source - extent / scale) / 2)
        case "tf_half_pixel_for_nn":
            return Sampling(extent, 1 / scale, _HALF / scale)
    raise UnsupportedError(f"coordinate_transformation_mode = {placing}")


CONVERTERS: dict[str, Converter] = {
    "AveragePool": partial(_pool, "mean"),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": partial(_global_pool, "mean"),
    "GlobalMaxPool": partial(_global_pool, "max"),
    "LpPool": _lp_pool,
    "LRN": _local_response,
    "MaxPool": partial(_pool, "max"),
    "Resize": _resize,
    "Upsample": _resize,
}
