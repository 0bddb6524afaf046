"""A `torch.nn.Module` as a source, by way of torch's ONNX exporter."""

from __future__ import annotations

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorset.errors import TensorSetError, UsageError
from tensorset.tasks.graph.node import Graph
from tensorset.tasks.sources import Options, Source, onnx_source


def is_module(source: object) -> bool:
    torch = sys.modules.get("torch")  # whoever has a module has imported torch
    return torch is not None and isinstance(source, torch.nn.Module)


def module_source(module: Any, example_inputs: Any, options: Options) -> Source:
    """`example_inputs` is a tensor, a sequence of arguments or a dict of keyword arguments."""
    if example_inputs is None:
        raise UsageError("a torch module needs example_inputs, such as (torch.zeros(1, 3, 8, 8),).")
    form = Options(layout=options.layout, winograd=options.winograd)

    def build() -> Graph:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "module.onnx"
            _export(module, example_inputs, path)
            path.with_suffix(".onnx.data").unlink(missing_ok=True)
            return onnx_source(path, form).build()

    named = onnx_source(Path(), form, type(module).__name__)
    return replace(named, build=build, takes=frozenset())


def _export(module: Any, inputs: Any, path: Path) -> None:
    import torch

    keywords = inputs if isinstance(inputs, dict) else {}
    arguments = (
        () if keywords else tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)
    )
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        torch.onnx.export(module, arguments, path, kwargs=keywords, dynamo=True, verbose=False)
    except ModuleNotFoundError as error:
        raise TensorSetError(f"torch's ONNX exporter needs {error.name}. Install it.") from error
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise TensorSetError(f"torch cannot export {type(module).__name__}: {cause}") from error
    finally:
        for part, training in modes:
            part.training = training
