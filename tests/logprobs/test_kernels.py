"""The Triton kernels without a GPU: their results in the interpreter, and their compilation for an H100."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from replay import ReplayWarning
from replay.logprobs import compute, self_check
from tests.logprobs.kernel_cases import CHECKS, scored_by_kernels
from tests.logprobs.reference import random_case, softcap

triton = pytest.importorskip("triton", reason="Triton is published for Linux only")


def test_the_kernels_match_torch_and_float64_in_the_interpreter():
    """The interpreter must be chosen before Triton is imported, so this takes a process of its own."""
    finished = subprocess.run(
        [sys.executable, "-m", "tests.logprobs.kernel_cases"],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert finished.stdout.splitlines() == [f"passed {check.__name__}" for check in CHECKS], finished.stderr


class CompileInsteadOfLaunch:
    """Stands in for a kernel, and compiles it for sm_90 with the types of the arguments that it is launched with."""

    def __init__(self, kernel):
        self.kernel, self.compiled = kernel, {}

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, **constants):
        from triton.backends.compiler import GPUTarget
        from triton.runtime.jit import mangle_type

        arguments = dict(zip(self.kernel.arg_names, args, strict=False))
        constants |= {name: None for name, value in arguments.items() if value is None}
        signature = {
            name: "constexpr" if name in constants else mangle_type(arguments[name]) for name in self.kernel.arg_names
        }
        aligned = {
            (index,): [["tt.divisibility", 16]]
            for index, value in enumerate(args)
            if isinstance(value, torch.Tensor) or (isinstance(value, int) and value % 16 == 0)
        }
        if (key := tuple(signature.values())) not in self.compiled:
            source = triton.compiler.ASTSource(self.kernel, signature, constants, aligned)
            self.compiled[key] = triton.compile(source, target=GPUTarget("cuda", 90, 32))


def test_every_kernel_compiles_for_sm_90_without_atomics(monkeypatch, tmp_path, real_tiles):
    from replay.logprobs import kernels as module

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernels = {}
    for name in [name for name in vars(module) if name.endswith("_kernel")]:
        kernels[name] = CompileInsteadOfLaunch(getattr(module, name))
        monkeypatch.setattr(module, name, kernels[name])

    case = random_case([0, 1, *[40] * 4], vocabulary=64, width=2048, dtype=torch.bfloat16, bias=False, device="meta")
    fused = scored_by_kernels(case, entropy_grad=True)
    (fused.logprobs + fused.entropy + scored_by_kernels(case, logit_transform=softcap).logprobs).sum().backward()
    logits = case.logits().bfloat16()
    monkeypatch.setattr(compute, "kernels_usable", lambda *_: True)
    compute.token_logprobs(logits, case.tokens).logprobs.sum().backward()

    assert len(kernels) == 6
    for name, kernel in kernels.items():
        assert kernel.compiled, f"{name} was never launched"
        for binary in kernel.compiled.values():
            assert binary.asm["cubin"]
            assert ".target sm_90" in binary.asm["ptx"]
            assert "tt.atomic" not in binary.asm["ttir"]


def test_kernels_that_cannot_run_are_refused_with_one_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "replay.logprobs.kernels", None)
    arguments = (torch.device("cpu"), torch.float32, torch.float32, 8)
    with pytest.warns(ReplayWarning, match="failed their self-check.*ModuleNotFoundError.*torch path") as caught:
        assert not self_check.passes.__wrapped__(*arguments)
        assert not self_check.passes.__wrapped__(*arguments)
    assert len(caught) == 1


def test_only_a_gpu_in_fp32_arithmetic_considers_the_kernels(monkeypatch):
    monkeypatch.setattr(self_check, "passes", lambda *_: True)
    assert self_check.kernels_usable(torch.device("cuda"), torch.bfloat16, torch.float32)
    assert not self_check.kernels_usable(torch.device("cuda"), torch.float64, torch.float32)
    assert not self_check.kernels_usable(torch.device("cpu"), torch.float32, torch.float32)
