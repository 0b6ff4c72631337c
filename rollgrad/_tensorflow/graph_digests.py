"""Hashes of what a graph computes, which leave out the names that differ from trace to trace."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

_GRADIENT = "_gradient_op_type"
# They hold such names, or follow from the rest.
_INCIDENTAL = (_GRADIENT, "_output_shapes", "_class")


def of_definition(definition: Any, outputs: Sequence[str]) -> bytes:
    """Returns the hash of a `GraphDef` with these output tensors, and of the functions it calls."""
    functions = {each.signature.name: each for each in definition.library.function}

    @functools.cache
    def of_function(name: str) -> bytes:
        if name not in functions:
            return name.encode()
        signature, results = functions[name].signature, functions[name].ret
        inputs = [each.name for each in signature.input_arg]
        returned = [results[each.name] for each in signature.output_arg]
        return of_nodes(inputs, functions[name].node_def, returned)

    def of_nodes(inputs: Sequence[str], nodes: Sequence[Any], outputs: Sequence[str]) -> bytes:
        numbers = {name: i for i, name in enumerate([*inputs, *(node.name for node in nodes)])}

        def numbered(tensors: Sequence[str]) -> bytes:
            parts = (name.partition(":") for name in tensors if name[0] != "^")
            # What a node only waits for comes from a set, in any order.
            awaited = sorted(numbers[name[1:]] for name in tensors if name[0] == "^")
            return str([*((numbers[name], place) for name, _, place in parts), awaited]).encode()

        digest = hashlib.sha256(numbered(outputs))
        for node in nodes:
            digest.update(of_function(node.op) + numbered(node.input))
            for name in sorted(node.attr.keys() - _INCIDENTAL):
                value = node.attr[name]
                called = [value.func] if value.HasField("func") else value.list.func
                content = b"".join(of_function(each.name) for each in called)
                digest.update(name.encode() + (content or value.SerializeToString()))
        return digest.digest()

    return of_nodes((), definition.node, outputs)


def nodes_of(definition: Any) -> list[Any]:
    """Returns the operations of a `GraphDef`, at any depth."""
    inner = (node for function in definition.library.function for node in function.node_def)
    return [*definition.node, *inner]


def custom_gradients(definition: Any) -> set[bytes]:
    """Returns the names of the Python functions that stand in for its operations' own gradients."""
    return {
        node.attr[_GRADIENT].s
        for node in nodes_of(definition)
        if _GRADIENT in node.attr and not node.op.endswith("PartitionedCall")
    }
