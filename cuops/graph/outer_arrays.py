"""Proving that a traced function uses outer CuPy arrays only as operands of recorded ops.

A guard cannot compare device memory without synchronizing. It need not, if the program reads such
an array in place on each call and nothing else has read it.
"""

import dis
import types
from collections.abc import Iterator, Sequence
from typing import Any

from cuops.core.arrays import is_cupy
from cuops.core.dispatch import HANDLERS, apply, get_concrete_array
from cuops.ops.cast import SNAPSHOT

_NAME_OPCODES = {*dis.hasname, *dis.hasfree, dis.opmap["LOAD_DEREF"]}
_OP_MODULES = ("cuops.ops.", "cuops.compat")


def list_evaluated_names(code: types.CodeType, scope: dict[str, Any]) -> set[str]:
    """The names that `code` uses other than as a whole argument of a call to a cuops op."""
    instructions = list(dis.get_instructions(code))
    arguments = {
        index
        for end, instruction in enumerate(instructions)
        if instruction.opname in ("CALL", "CALL_KW")
        for index in _iterate_op_arguments(instructions, end, scope)
    }
    return {
        instruction.argval
        for index, instruction in enumerate(instructions)
        if instruction.opcode in _NAME_OPCODES and index not in arguments
    }


def reads_device_memory(frame: types.FrameType) -> bool:
    """Whether this new frame of cuops computes on a CuPy array instead of recording an op."""
    if frame.f_code is get_concrete_array.__code__:
        return is_cupy(frame.f_locals["value"])
    if frame.f_code is not apply.__code__ or frame.f_locals["primitive"] is SNAPSHOT:
        return False
    operands = frame.f_locals["operands"]
    return any(map(is_cupy, operands)) and HANDLERS.keys().isdisjoint(map(type, operands))


def _iterate_op_arguments(
    instructions: Sequence[dis.Instruction], end: int, scope: dict[str, Any]
) -> Iterator[int]:
    """If `instructions[end]` calls an op, the indices of the loads that are whole arguments."""
    call = instructions[end]
    argument_count = call.argval + (call.opname == "CALL_KW")  # the keywords are one more value
    # Walking backwards, the summed stack effect reaches a new maximum where an argument starts.
    start, depth, completed_count, loads = end, 0, 0, []
    is_argument_end = True
    while completed_count < argument_count:
        if not start or instructions[start].is_jump_target:
            return
        start -= 1
        instruction = instructions[start]
        if instruction.opname == "KW_NAMES":  # Python 3.12
            continue
        if is_argument_end and instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            loads.append(start)
        depth += dis.stack_effect(instruction.opcode, instruction.arg)
        is_argument_end = depth > completed_count
        completed_count = max(completed_count, depth)
    if completed_count == argument_count and _is_op_loaded(instructions[: start + 1], scope):
        yield from loads


def _is_op_loaded(instructions: Sequence[dis.Instruction], scope: dict[str, Any]) -> bool:
    """Whether a global op, or an op of a global module, is loaded before the last instruction."""
    attributes: list[str] = []
    for index in reversed(range(len(instructions) - 1)):
        instruction = instructions[index]
        if instructions[index + 1].is_jump_target:
            return False
        if instruction.opname == "LOAD_ATTR":
            attributes.append(instruction.argval)
        elif instruction.opname == "LOAD_GLOBAL":
            value = scope.get(instruction.argval)
            while attributes and isinstance(value, types.ModuleType):
                value = vars(value).get(attributes.pop())
            is_function = type(value) is types.FunctionType and not attributes
            return is_function and value.__module__.startswith(_OP_MODULES)
        elif instruction.opname != "PUSH_NULL":
            return False
    return False
