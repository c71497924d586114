"""IREE's front ends are loaded only for a module that needs one."""

import pytest
from iree.compiler import ir

from kpad.ir import tools
from kpad.ir.context import new_context

NEGATION = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {{
  %y = {} %x : tensor<4xf32>
  return %y : tensor<4xf32>
}}"""


@pytest.mark.parametrize("spell", [str, tools.bytecode_of])
@pytest.mark.parametrize("op", ["stablehlo.negate", "arith.negf"])
def test_front_ends_are_on_where_they_are_needed(op, spell, monkeypatch):
    run, commands = tools._run, []
    monkeypatch.setattr(tools, "_run", lambda *command: commands.append(command) or run(*command))
    module = ir.Module.parse(NEGATION.format(op), new_context())
    converted = tools.run_iree_compile(spell(module.operation), ["--compile-to=input"]).decode()
    assert "arith.negf" in converted and "stablehlo.negate" not in converted
    [(_, _, flags)] = commands
    assert ("--iree-input-type=none" in flags) == (op == "arith.negf")
