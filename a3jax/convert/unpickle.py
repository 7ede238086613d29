"""A pickle reader that imports nothing and calls nothing.

Python's own unpickler trusts the lengths and memo indices in a file and hashes whatever it is told to, even
when its classes are restricted. So this one follows the instructions itself and only writes calls down.
"""

import dataclasses
import pickletools
from typing import Any, BinaryIO

from a3jax.convert.limits import MAX_INSTRUCTIONS, check_limit

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"}
    | {"STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
    | {"BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"}
)


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Placeholder:
    """A class or function that the file names or, with `args`, the result of calling it."""

    name: str
    args: Any = None
    state: Any = None
    items: Any = None  # What was put into a subclass of dict or list.


def unpickle(stream: BinaryIO) -> tuple[Any, list[Any]]:
    """Reads one pickle as built-in containers and placeholders; also returns its persistent ids.

    Dict keys come back as strings, sets as lists, and a persistent id stands for itself.
    """
    stack: list[Any] = []
    outer_stacks: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    persistent_ids = []
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream), 1):
        check_limit(count, MAX_INSTRUCTIONS, "pickle instructions")
        if pickletools.markobject in opcode.stack_before:
            operands, stack = stack, outer_stacks.pop()
        match opcode.name:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                memo[str(argument)] = stack[-1]
            case "MEMOIZE":
                memo[str(len(memo))] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(memo[str(argument)])
            case name if name in _LITERALS:
                stack.append(argument)
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "MARK":
                outer_stacks.append(stack)
                stack = []
            case "TUPLE":
                stack.append(tuple(operands))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(_pop(stack, len(opcode.stack_before)))
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "LIST" | "FROZENSET":
                stack.append(operands)
            case "APPEND":
                _contents(stack[-2], []).append(stack.pop())
            case "APPENDS" | "ADDITEMS":
                _contents(stack[-1], []).extend(operands)
            case "EMPTY_DICT":
                stack.append({})
            case "SETITEM":
                _update(stack[-3], _pop(stack, 2))
            case "SETITEMS":
                _update(stack[-1], operands)
            case "GLOBAL":
                stack.append(Placeholder(_dotted(str(argument).split(" ", 1))))
            case "STACK_GLOBAL":
                stack.append(Placeholder(_dotted(_pop(stack, 2))))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, args = _pop(stack, len(opcode.stack_before))[:2]
                stack.append(_record_call(function, args))
            case "INST":
                stack.append(Placeholder(_dotted(str(argument).split(" ", 1)), tuple(operands)))
            case "OBJ":
                stack.append(_record_call(operands[0], tuple(operands[1:])))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "BINPERSID":
                persistent_ids.append(stack[-1])
            case "POP":
                stack.pop()
            case "PROTO" | "FRAME" | "POP_MARK" | "STOP":
                pass
            case name:
                raise ValueError(f"torch.save doesn't write the pickle instruction {name}")
    return stack.pop(), persistent_ids


def _pop(stack: list[Any], count: int) -> tuple[Any, ...]:
    return tuple(stack.pop() for _ in range(count))[::-1]


def _dotted(module_and_name: Any) -> str:
    return ".".join(part[:100] for part in module_and_name)


def _record_call(function: Any, args: Any) -> Placeholder:
    call = Placeholder(function.name if isinstance(function, Placeholder) else "", args)
    match call.name, args:
        case "collections.OrderedDict", (list(pairs),):  # Python 2 passes the items as an argument.
            for key, value in pairs:
                _update(call, (key, value))
            pairs.clear()  # Else a small file could have one list copied many times.
    return call


def _update(target: Any, pairs: Any) -> None:
    entries = _contents(target, {})
    for key, value in zip(pairs[::2], pairs[1::2], strict=True):
        if not isinstance(key, str):
            # Hashing or printing anything larger can take unbounded time.
            key = str(key) if isinstance(key, int) and key.bit_length() <= 64 else f"#{len(entries)}"
        entries[key] = value


def _contents(target: Any, empty: Any) -> Any:
    if not isinstance(target, Placeholder):
        return target
    if target.items is None:
        target.items = empty
    return target.items
