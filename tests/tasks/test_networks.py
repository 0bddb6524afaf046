from collections import Counter

import numpy as np
import pytest
from task_by_task import run_graph

from tensorset.ansor.task_files import read_task_file
from tensorset.errors import UsageError
from tensorset.tasks import catalog
from tensorset.tasks.graph.node import in_order
from tensorset.tasks.networks import NETWORKS
from tensorset.tasks.sources import Options, named_source, network_source, operator_task


def extracted(family, **options):
    source = network_source(family, Options(**options))
    return source.extract(source.build())


# Multiply-adds in billions, at the default size. torchvision publishes those of its models; the
# others follow from the layers' widths.
MULTIPLY_ADDS = {
    "resnet_18": 1.81,
    "resnet_50": 4.09,
    "wide_resnet_50": 11.40,
    "resnext_50": 4.23,
    "resnet3d_18": 40.70,
    "mobilenet_v2": 0.30,
    "mobilenet_v3": 0.217,
    "inception_v3": 5.71,
    "densenet_121": 2.83,
    "vgg_16": 15.47,
    "vit_base": 17.56,
    "convnext_tiny": 4.46,
    "bert_tiny": 6 * 128 * 512 * (4 * 512 + 2 * 2048 + 2 * 128) / 1e9,
    "bert_large": 24 * 128 * 1024 * (4 * 1024 + 2 * 4096 + 2 * 128) / 1e9,
    "llama_8b_decode": (32 * (2 * 4096 + 2 * 1024 + 3 * 14336 + 2 * 1024) + 128256) * 4096 / 1e9,
}


@pytest.mark.parametrize("family", NETWORKS)
def test_network_has_the_work_of_its_architecture(family):
    result = extracted(family)
    assert result.tasks and not result.problems
    if family in MULTIPLY_ADDS:
        flops = sum(result.tasks[key].flops * n for key, n in result.weights.items())
        assert 1 <= flops / (2e9 * MULTIPLY_ADDS[family]) < 1.04


def test_tenset_tasks_have_our_ids_and_weights(shared):
    missed = Counter()
    for path in sorted((shared / "logs/tenset_tasks").glob("*.pkl")):
        family, target = path.name[2:].split(",")[0], "cuda" if "cuda" in path.name else "llvm"
        ours = extracted(family, batch=4 if family == "dcgan" else 1, winograd=target).weights
        missed[family] += sum(ours.get(x.task.id) != x.weight for x in read_task_file(path))
    assert +missed == {"bert_base": 2}  # Relay's polynomials for erf and tanh


def test_the_exported_resnet_has_the_tasks_of_the_built_in_one(shared):
    from tensorset.tasks.sources import onnx_source

    source = onnx_source(shared / "models/resnet50.onnx", Options())
    assert source.extract(source.build()).weights == extracted("resnet_50").weights


def test_a_built_in_network_computes_the_same_in_each_layout():
    roots = network_source("resnet_18", Options(size=16)).build().roots
    random = np.random.default_rng(0)
    given = {
        node: random.standard_normal(node.shape, "float32") * (node.shape[0] / node.size) ** 0.5
        for node in in_order(roots, lambda _: True)
        if not node.operator
    }
    (first,), _ = run_graph(roots, given, "nchw")
    (second,), _ = run_graph(roots, given, "nhwc")
    np.testing.assert_allclose(first, second, atol=1e-4 * np.abs(first).max())


@pytest.mark.parametrize("operator", catalog.OPERATORS)
def test_an_operator_is_one_task_and_its_listed_defaults_can_be_typed(operator):
    spelled = catalog.spelled(catalog.OPERATORS[operator].defaults)
    assert operator_task(operator).id == operator_task(f"{operator}:{spelled}").id


def test_dense_takes_data_and_weights_and_nothing_else():
    task = operator_task(" Dense: K=768, m=128,n=3072,")
    assert [tensor.shape for tensor in task.inputs] == [(128, 768), (3072, 768)]
    assert task.flops == 2 * 128 * 3072 * 768


def test_a_global_pool_has_known_flops():
    assert operator_task("global_avg_pool:h=14,w=14,c=480").flops == (14 * 14 + 1) * 480


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dense:m=0", "m must be a whole number from 1"),
        ("dense:m=1.5", "m must be"),
        ("dense:m=2x3", "m must be"),
        ("dense:mm=3", "Did you mean m"),
        ("dense:m=1,m=2", "once"),
        ("dense:128", "once"),
        ("dense:act=swoosh", "one of none, relu"),
        ("conv2d:ci=6,groups=4", "must divide"),
        ("conv2d:h=2,pad=0", "larger than"),
        ("conv2d:kernel=1x2x3", "does not fit"),
        ("resnet_18:fast", "resnet_18:b1:224"),
        ("inception_v3:b1:16", "larger than"),
    ],
)
def test_a_mistake_in_a_source_is_named(text, message):
    with pytest.raises(UsageError, match=message):
        named_source(text, Options()).build()
