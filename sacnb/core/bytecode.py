"""What a function's compiled code refers to."""

from types import CodeType


def names_in(code: CodeType) -> list[str]:
    """Return the globals and attributes that a function and its inner functions use."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for function in inner for name in names_in(function))]
