"""Queries and edits of a traced graph that several passes need."""

from __future__ import annotations

from typing import Any

from torch import fx, nn

from .tracing import get_constant, get_function_name


def get_module(node: fx.Node) -> nn.Module | None:
    return node.meta.get("module")


def add_module_call(node: fx.Node, module: nn.Module, *inputs: fx.Node) -> None:
    """Make `node` call `module`, which has no side effects."""
    node.op, node.target, node.args, node.kwargs = "call_module", f"frozen_{node.name}", inputs, {}
    node.meta.update(module=module, name="", has_side_effect=False)


def list_data_users(node: fx.Node) -> list[fx.Node]:
    """The users that need more of `node` than its size."""
    return [user for user in node.users if get_function_name(user) != "size"]


def get_only_user(node: fx.Node) -> fx.Node | None:
    users = list_data_users(node)
    return users[0] if len(users) == 1 else None


def remove_node(node: fx.Node, replacement: fx.Node) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


def is_mutated_between(first: fx.Node, last: fx.Node) -> bool:
    """Whether any node between the two has a side effect."""
    node = first.next
    while node is not last and not node.meta.get("has_side_effect"):
        node = node.next
    return node is not last


def bind_arguments(node: fx.Node, **defaults: Any) -> dict[str, Any] | None:
    """The values of a call's arguments after the first, or None unless they are all constant.

    Args:
        defaults: The function's parameters after the first, in order, with their default values.
    """
    arguments = defaults | dict(zip(defaults, node.args[1:], strict=False)) | dict(node.kwargs)
    nodes: list[fx.Node] = []
    fx.map_arg(arguments, nodes.append)
    if not node.args or any(get_constant(argument) is None for argument in nodes):
        return None
    return dict(fx.map_arg(arguments, get_constant))


def remove_unused_nodes(graph: fx.Graph) -> None:
    """Cut constants off from the calls that computed them, and erase what nothing needs."""
    for node in reversed(graph.nodes):
        if node.op in ("placeholder", "output") or node.meta.get("has_side_effect"):
            continue
        if not node.users:
            graph.erase_node(node)
        elif get_constant(node) is not None:
            node.op, node.target, node.args, node.kwargs = "get_attr", f"frozen_{node.name}", (), {}
