"""A tree of markup that is parsed only as far as it is read, so that a large file is never held whole."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import lru_cache
from html import unescape
from itertools import count
from typing import NoReturn
from xml.parsers import expat

from ragserve.documents import limits
from ragserve.documents.limits import UnreadableError, check_depth, check_size

Attributes = Mapping[str, str]

_NONE: Attributes = {}


def is_on(value: str | None) -> bool:
    return value not in (None, "0", "false", "off", "none")


class Node:
    """An element, named without its namespace. A piece of text has no name, and nor has `ABSENT`: both are false.

    `stream` and `walk` forget what they have passed, so they can be called once. The other methods keep it.
    """

    __slots__ = ("attributes", "children", "data", "name", "steps")

    def __init__(self, name: str = "", attributes: Attributes = _NONE, data: str = "") -> None:
        self.name, self.attributes, self.data = name, attributes, data
        self.children: list[Node] = []
        self.steps: Iterator[bool] | None = None  # The parser, until this element has ended.

    def __bool__(self) -> bool:
        return bool(self.name)

    def __iter__(self) -> Iterator["Node"]:
        return self._growing() if self.steps else iter(self.children)

    def _growing(self) -> Iterator["Node"]:
        for index in count():
            while index == len(self.children):
                if not (self.steps and next(self.steps, False)):
                    return
            yield self.children[index]

    def stream(self) -> Iterator["Node"]:
        while self.children or (self.steps and next(self.steps, False)):
            children, self.children = self.children, []
            yield from children

    def walk(self, *names: str) -> Iterator["Node"]:
        """The outermost elements inside it that have one of these names."""
        for child in self.stream():
            if child.name in names:
                yield child
            elif child.children or child.steps:
                yield from child.walk(*names)

    def all(self, *names: str) -> list["Node"]:
        """As `walk`."""
        return [one for child in self for one in ([child] if child.name in names else child.all(*names))]

    def find(self, *names: str) -> "Node":
        return next(iter(self.all(*names)), ABSENT)

    def child(self, *names: str) -> "Node":
        for child in self:
            if child.name in names:
                return child
        return ABSENT

    def get(self, attribute: str, default: str = "") -> str:
        return self.attributes.get(attribute, default)

    def number(self, attribute: str, default: int = 0) -> int:
        return int(self.attributes.get(attribute) or default)

    def is_on(self, attribute: str) -> bool:
        return is_on(self.attributes.get(attribute))

    def values(self) -> dict[str, str]:
        """The `val` of each child. One with none, such as `<strike/>`, switches its property on."""
        return {child.name: child.get("val", "1") for child in self}

    @property
    def text(self) -> str:
        return self.data or "".join([child.text for child in self])


ABSENT = Node()


class TreeBuilder:
    """A parser calls it, and pauses at each of its `steps`. The elements in `skip` are left out with their content."""

    def __init__(self, parse: Callable[["TreeBuilder"], Iterator[bool]] | None = None, skip: Container[str] = ()):
        self.root, self._skip = Node("document"), skip
        self.root.steps = parse(self) if parse else None
        self.open = [self.root]

    def start(self, tag: str, attributes: Attributes = _NONE) -> None:
        parent = self.open[-1]
        if parent is ABSENT or (name := tag.rpartition(" ")[2]) in self._skip:
            node = ABSENT
        else:
            node = Node(name, {_local(key): attributes[key] for key in attributes} if attributes else _NONE)
            node.steps = parent.steps
            parent.children.append(node)
        self.open.append(node)
        if len(self.open) > limits.MAX_DEPTH:
            check_depth(len(self.open))

    def end(self, tag: str = "") -> None:
        self.open.pop().steps = None

    def text(self, data: str) -> None:
        if (parent := self.open[-1]) is not ABSENT:
            parent.children.append(Node("", _NONE, data))


def parse_xml(chunks: Iterable[bytes], complaint: str, skip: Container[str] = (), encoding: str | None = None) -> Node:
    """The outermost element. `complaint` has `{}` for a fault's place. `encoding` overrides the declared one."""

    def parse(tree: TreeBuilder) -> Iterator[bool]:
        parser, fed_bytes = expat.ParserCreate(encoding, namespace_separator=" "), 0
        parser.buffer_text, parser.EntityDeclHandler = True, _refuse_entity
        parser.StartElementHandler, parser.EndElementHandler = tree.start, tree.end
        parser.CharacterDataHandler = tree.text
        parser.SkippedEntityHandler = lambda name, _: tree.text(unescape(f"&{name};"))  # Its DTD is never fetched.
        try:
            for chunk in chunks:
                parser.Parse(chunk)
                fed_bytes += len(chunk)
                check_size("one XML tag", fed_bytes - parser.CurrentByteIndex, limits.MAX_PIECE_CHARS)
                if len(tree.open) > 1:
                    yield True
            parser.Parse(b"", True)
        except expat.ExpatError as error:
            raise UnreadableError("corrupt", complaint.replace("{}", str(error))) from error
        yield True

    return next(TreeBuilder(parse, skip).root.stream(), ABSENT)


@lru_cache(maxsize=1024)
def _local(attribute: str) -> str:
    namespace, _, name = attribute.rpartition(" ")
    return f"r:{name}" if namespace.endswith("/relationships") else name  # A slide has both id and r:id.


def _refuse_entity(*declaration: object) -> NoReturn:
    raise UnreadableError("corrupt", "it declares XML entities, which are never resolved; save it again")
