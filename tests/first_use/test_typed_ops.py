"""`tightrope.ops`, as a program, an editor and a type checker see it."""

import ast
import inspect
import subprocess
import sys

import numpy as np
import pytest

import tightrope
from tightrope.nodes.registry import built_in_names

PROGRAM = """
import tightrope
from tightrope import Contract, InputSpec, Lowered, Mismatch, NodeSpec, Op, PipelineSpec, TensorType, Type, ops


class Negate(Op):
    def contract(self, x: Type) -> Contract:
        if not isinstance(x, TensorType):
            raise Mismatch("needs a tensor")
        return Contract(x)

    def lower(self, x: Type) -> Lowered | None:
        return Lowered({"x": x}, {"y": x}, "y = Neg(x)") if isinstance(x, TensorType) else None


nodes = {
    "rgb": NodeSpec(op=ops.Decode(), wiring="photo"),
    "small": NodeSpec(op=tightrope.ops.Resize(size=8)),
    "pixels": NodeSpec(op=ops.Normalize(mean=(0.5, 0.5, 0.5), std=0.5)),
    "mask": NodeSpec(op=ops.ToMask()),
}
spec = PipelineSpec(inputs={"photo": InputSpec(type="image")}, nodes=nodes)
"""
MISTAKES = ['ops.Resize(size="large")', "ops.Resize(sise=8)", "ops.Resise(size=8)", "tightrope.Pipelin"]


def test_every_built_in_op_is_there_for_programs_and_for_editors():
    imports = [
        node for node in ast.walk(ast.parse(inspect.getsource(tightrope.ops))) if isinstance(node, ast.ImportFrom)
    ]
    declared = {node.module: node.names[0].asname for node in imports if node.module.startswith("tightrope.nodes.ops.")}
    classes = [getattr(tightrope.ops, name) for name in dir(tightrope.ops)]
    assert len(classes) == len(built_in_names())
    assert declared == {op.__module__: op.__name__ for op in classes}, "add the op's import to pipelines/ops.py"


def test_a_pipeline_of_classes_runs():
    program = {}
    exec(PROGRAM, program)
    with tightrope.Pipeline(program["spec"]) as pipeline:
        mask = pipeline.run(np.full((20, 30, 3), (0, 0, 9), np.uint8))["mask"]
    assert np.array_equal(mask, np.full((20, 30), 2))


@pytest.mark.slow
def test_strict_mypy_finds_the_mistakes_and_nothing_else(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM + "\n".join(MISTAKES))
    command = [sys.executable, "-m", "mypy", "--strict", "--no-error-summary", "program.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stdout
    first = PROGRAM.count("\n") + 1
    assert {int(line.split(":")[1]) for line in report.splitlines() if "error" in line} == {
        *range(first, first + len(MISTAKES))
    }, report
