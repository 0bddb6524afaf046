"""The built-in networks. Each is a function of a batch and a size that gives a graph's output."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tensorset.tasks.graph.node import Node
from tensorset.tasks.networks import convolutional, diffusion, resnets, transformers
from tensorset.tasks.networks.transformers import LLAMA_1B, LLAMA_8B, Widths


class Architecture(NamedTuple):
    build: Callable[[int, int], Node]
    size: int  # the default
    size_means: str = "image side"


def _bert(*widths: int) -> Architecture:
    return Architecture(partial(transformers.bert, Widths(*widths)), 128, "sequence")


NETWORKS = {
    "resnet_18": Architecture(resnets.resnet_18, 224),
    "resnet_50": Architecture(resnets.resnet_50, 224),
    "wide_resnet_50": Architecture(partial(resnets.resnet_50, width=128), 224),
    "resnext_50": Architecture(partial(resnets.resnet_50, width=128, groups=32), 224),
    "resnet3d_18": Architecture(resnets.resnet3d_18, 112, "side of 16 frames"),
    "mobilenet_v2": Architecture(convolutional.mobilenet_v2, 224),
    "mobilenet_v3": Architecture(convolutional.mobilenet_v3, 224),
    "inception_v3": Architecture(convolutional.inception_v3, 299),
    "densenet_121": Architecture(convolutional.densenet_121, 224),
    "vgg_16": Architecture(convolutional.vgg_16, 224),
    "dcgan": Architecture(convolutional.dcgan, 64),
    "bert_tiny": _bert(6, 512, 2048, 8),
    "bert_base": _bert(12, 768, 3072, 12),
    "bert_medium": _bert(12, 1024, 4096, 16),
    "bert_large": _bert(24, 1024, 4096, 16),
    "llama_1b_prefill": Architecture(partial(transformers.prefill, LLAMA_1B), 128, "sequence"),
    "llama_1b_decode": Architecture(partial(transformers.decode, LLAMA_1B), 1024, "context"),
    "llama_8b_prefill": Architecture(partial(transformers.prefill, LLAMA_8B), 128, "sequence"),
    "llama_8b_decode": Architecture(partial(transformers.decode, LLAMA_8B), 1024, "context"),
    "vit_base": Architecture(transformers.vit_base, 224),
    "convnext_tiny": Architecture(convolutional.convnext_tiny, 224),
    "whisper_base_encoder": Architecture(transformers.whisper_base_encoder, 3000, "audio frames"),
    "diffusion_unet": Architecture(diffusion.unet, 64, "latent side"),
}
