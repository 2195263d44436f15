"""How large a config becomes once each `${...}` is resolved, worked out without resolving any."""

import re
from dataclasses import astuple

from tuner.config.limits import MAX_REFERENCE_CHAIN, Size, check_depth
from tuner.config.tree import Node
from tuner.errors import UserError

KeyPath = tuple[str, ...]

# A reference's key, or the start of one that an inner reference completes. Some resolvers take a key too.
_REFERENCE = re.compile(
    r"""(?<!\\)(?:\\\\)*\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+)\s*:\s*['"]?)?"""
    r"""(?P<dots>\.*)(?P<key>[^${}:,'"\s]*)\s*(?=(?P<next>.?))"""
)


def check_expansion(tree: Node) -> None:
    """Refuse a config that is past a limit now, or would be once it is resolved."""
    _Expansion(tree).size_of(tree, (), chain=0)


class _Expansion:
    def __init__(self, tree: Node) -> None:
        self._tree = tree
        self._known: dict[KeyPath, tuple[Size, int]] = {}

    def size_of(self, node: Node, path: KeyPath, chain: int) -> tuple[Size, int]:
        """The node's size, and the longest chain of references from it. `chain` references have led here."""
        check_depth(len(path), node.origin)
        _check_chain(chain, node)
        if path in self._known:
            return self._known[path]
        self._known[path] = Size(), 0  # a cycle adds nothing here; omegaconf refuses it
        text = node.value if isinstance(node.value, str) else ""
        size, longest = Size(), 0
        size.add(Size(values=1, characters=len(text)), node.origin)
        for name, child in _children(node).items():
            inner, links = self.size_of(child, (*path, name), chain)
            size.add(inner, child.origin)
            size.add(Size(characters=len(name)), child.origin)
            longest = max(longest, links)
        for reference in _REFERENCE.finditer(text):
            _check_chain(text.count("${", 0, reference.end()) - text.count("}", 0, reference.end()), node)
            size.add(Size(references=1), node.origin)
            if found := [self.size_of(*target, chain + 1) for target in self._targets(reference, path)]:
                size.add(Size(*map(max, zip(*(astuple(each) for each, _ in found), strict=True))), node.origin)
                longest = max(longest, 1 + max(links for _, links in found))
        _check_chain(longest, node)
        self._known[path] = size, longest
        return size, longest

    def _targets(self, reference: re.Match[str], source: KeyPath) -> list[tuple[Node, KeyPath]]:
        """What the reference may name: one node, or any key of a section where its name is computed."""
        if reference["next"] == ":":  # a resolver, such as oc.env
            return []
        computed = reference["next"] == "$"
        parts = re.split(r"[.\[]", reference["key"].replace("]", ""))
        start = source[: -len(reference["dots"])] if reference["dots"] else ()
        node, path = self._tree, source[:0]
        for part in [*start, *(parts[:-1] if computed else parts)]:
            if isinstance(node.value, str):  # perhaps a reference itself, which stands for a whole section
                return [(node, path)]
            if part not in (children := _children(node)):
                return []
            node, path = children[part], (*path, part)
        if computed and _children(node):
            return [(child, (*path, name)) for name, child in _children(node).items()]
        return [(node, path)]


def _children(node: Node) -> dict[str, Node]:
    if isinstance(node.value, list):
        return {str(index): child for index, child in enumerate(node.value)}
    return node.value if isinstance(node.value, dict) else {}


def _check_chain(length: int, node: Node) -> None:
    if length > MAX_REFERENCE_CHAIN:
        raise UserError(
            f"The config passes the limit of {MAX_REFERENCE_CHAIN} ${{...}} references in a chain, or inside one "
            f"another ({node.origin}).\nRefer to the key that holds the value."
        )
