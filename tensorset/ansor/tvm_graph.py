"""The JSON that `tvm.ir.save_json` writes: a list of nodes that refer to each other by number."""

from __future__ import annotations

import base64
import json
from typing import Any


class Node:
    """One object of a graph. Malformed graphs raise Python's own errors."""

    __slots__ = ("_fields", "_nodes", "kind", "number")

    def __init__(self, nodes: list[Any], number: int) -> None:
        self._nodes, self._fields, self.number = nodes, nodes[number], number
        self.kind = _text(self._fields["type_key"])

    @classmethod
    def root(cls, text: str) -> Node:
        graph = json.loads(text)
        return cls(graph["nodes"], graph["root"])

    def __getitem__(self, attribute: str) -> Node:
        return Node(self._nodes, int(self._fields["attrs"][attribute]))

    def literal(self, attribute: str) -> str:
        """An attribute that is a value, and not the number of another node."""
        return _text(self._fields["attrs"][attribute])

    def has(self, attribute: str) -> bool:
        return attribute in self._fields.get("attrs", ())

    @property
    def text(self) -> str:
        """The content of a string or a boxed number, or the name of an intrinsic."""
        if "repr_b64" in self._fields:
            return base64.b64decode(self._fields["repr_b64"]).decode()
        return _text(self._fields.get("repr_str", ""))

    @property
    def items(self) -> list[Node]:
        return [Node(self._nodes, number) for number in self._fields.get("data", ())]

    @property
    def entries(self) -> dict[str, Node]:
        return dict(zip(self._fields.get("keys", ()), self.items, strict=True))


def _text(value: Any) -> str:
    """It raises for what is not a string, and for surrogates, which no file can store."""
    str.encode(value)
    return value
