"""A pickle reader that imports nothing and calls nothing.

Python's own unpickler trusts the lengths and memo indices in a file and hashes whatever it is told to, even
when its classes are restricted. So this one follows the instructions itself and only writes calls down.
"""

import dataclasses
import pickletools
from typing import Any, BinaryIO

from a3jax.convert.limits import MAX_INSTRUCTIONS, check_limit

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"}
    | {"STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
    | {"BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"}
)
# These leave their first operand on the stack.
_IN_PLACE = frozenset({"APPEND", "SETITEM", "BUILD", "MEMOIZE", "BINPERSID", "STOP"})


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Placeholder:
    """A record of a class or function that the file names. With `args`, it records a call of it."""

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
        else:
            taken = len(opcode.stack_before) - (1 if opcode.name in _IN_PLACE else 0)
            operands = [stack.pop() for _ in range(taken)][::-1]
        match opcode.name:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                memo[str(len(memo) if argument is None else argument)] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(memo[str(argument)])
            case name if name in _LITERALS or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            case "MARK":
                outer_stacks.append(stack)
                stack = []
            case "EMPTY_TUPLE" | "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(operands))
            case "EMPTY_LIST" | "LIST" | "EMPTY_SET" | "FROZENSET":
                stack.append(operands)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                _contents(stack[-1], []).extend(operands)
            case "EMPTY_DICT":
                stack.append({})
            case "SETITEM" | "SETITEMS":
                _update(stack[-1], operands)
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(_named(operands or str(argument).split(" ", 1)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                stack.append(_record_call(operands[0], operands[1]))
            case "INST":
                stack.append(_record_call(_named(str(argument).split(" ", 1)), tuple(operands)))
            case "OBJ":
                stack.append(_record_call(operands[0], tuple(operands[1:])))
            case "BUILD":
                stack[-1].state = operands[0]
            case "BINPERSID":
                persistent_ids.append(stack[-1])
            case name if name not in ("PROTO", "FRAME", "POP", "POP_MARK", "STOP"):
                raise ValueError(f"torch.save doesn't write the pickle instruction {name}")
    return stack.pop(), persistent_ids


def _named(module_and_name: list[str]) -> Placeholder:
    return Placeholder(".".join(part[:100] for part in module_and_name))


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
