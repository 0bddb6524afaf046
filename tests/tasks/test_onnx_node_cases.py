"""The node tests of the `onnx` package, for every operator that we convert.

`pytest -s` on this file prints the counts that docs/extract.md gives.
"""

import re
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from task_by_task import Incomplete, check_against_onnxruntime, run_model

from tensorset.ir.scalars import DTYPE_BYTES
from tensorset.tasks.onnx.importer import CONVERTERS

# The forms that the docs name as unsupported, as patterns of "operator: reason".
UNSUPPORTED = (
    "Attention: softmax_precision",
    "BatchNormalization: training_mode",
    "Dropout: training mode",
    "(Gemm|Pad): an operand is empty",
    "MaxPool: output 2",
    "Mod: the type float32 without fmod",
    "Pow: pow cannot take int",
    "ScatterND: reduction",
)
# It expects the overhang of ceil_mode to count towards the mean. No runtime does that.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def single_node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases()
    return [
        case
        for case in cases
        if len(nodes := case.model.graph.node) == 1
        and nodes[0].op_type in CONVERTERS
        and not nodes[0].domain
    ]


def arrays(values):
    return [numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]


def is_measurable(value):
    return isinstance(value, (np.ndarray, np.generic)) and str(value.dtype) in DTYPE_BYTES


def run_with_known_parameters(model, feeds):
    """The cases feed shapes and axes as inputs, where a real model has them as constants."""
    while True:
        try:
            return run_model(model, feeds)[0]
        except Incomplete as error:
            if not (match := re.search(r"input (\d) depends on the data", error.args[0].reason)):
                raise
            name = model.graph.node[0].input[int(match[1]) - 1]
            model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))


def outcome(case):
    inputs, expected = map(arrays, case.data_sets[0])
    if case.model.graph.node[0].op_type == "Einsum" and inputs[0].dtype == "float64":
        inputs, expected = ([np.float32(x) for x in values] for values in (inputs, expected))
        for value in case.model.graph.input:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    if not all(map(is_measurable, inputs + expected)):
        return "of other types"
    feeds = {value.name: np.asarray(x) for value, x in zip(case.model.graph.input, inputs)}
    if case.name == DISPUTED:
        check_against_onnxruntime(case.model, feeds)
        return "as in onnxruntime"
    try:
        outputs = run_with_known_parameters(case.model, feeds)
    except Incomplete as error:
        problem = ": ".join(error.args[0])
        assert any(re.match(pattern, problem) for pattern in UNSUPPORTED), (case.name, problem)
        return "named as unsupported"
    for ours, theirs in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(
            ours, np.asarray(theirs), rtol=1e-3, atol=1e-5, strict=True, err_msg=case.name
        )
    return "passed"


@pytest.mark.skipif(not onnx.__version__.startswith("1.24."), reason="the cases of onnx 1.24")
def test_each_case_passes_or_is_named_as_unsupported():
    outcomes = [(case.model.graph.node[0].op_type, outcome(case)) for case in single_node_cases()]
    print(f"\n{len(CONVERTERS)} operators:", Counter(result for _, result in outcomes))
    passed = {name for name, result in outcomes if result == "passed"}
    assert set(CONVERTERS) - passed == {"Cast", "CastLike"}  # their cases are all of other types
