"""A calculator: as a tool, and as an environment that the model calls with `<calc>12 * (3 + 4)</calc>`."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

_CALL = re.compile(r"<calc>(.{1,200}?)</calc>", re.DOTALL)
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}


def calculate(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers, + - * / and brackets, such as 12 * (3 + 4).
    """
    try:
        return f"{_evaluate(ast.parse(str(expression).strip(), mode='eval').body):.12g}"
    except (SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError):
        raise ValueError("use numbers, + - * / and brackets, and do not divide by zero") from None


def environment(reply: str, **_: Any) -> str | None:
    """Answer the reply's first call. A reply without one is final."""
    call = _CALL.search(reply)
    if call is None:
        return None
    try:
        return f"<result>{calculate(call[1])}</result>"
    except ValueError as error:
        return f"<result>error: {error}</result>"


def _evaluate(node: ast.expr) -> float:
    """Walks the tree itself, because a model's text must never reach `eval`."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_evaluate(left), _evaluate(right))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_evaluate(operand))
    raise ValueError("not arithmetic")
