"""lpemu: a bit-exact numerical reference emulator for low-precision GPU arithmetic."""

import importlib
import sys
import types
from typing import Any

__version__ = "0.1.0"

# Each name is imported on first use, so that a command pays only for what it needs.
_EXPORTS = {
    "native.threads": "threads",
    "formats.record": "Format FORMATS get_format",
    "formats.arrays": "format_of",
    "formats.convert": "encode decode cast",
    "formats.packing": "pack unpack",
    "formats.blocks": "Quantized quantize",
    "formats.ck": "ck_encode CK_CONVERSIONS",
    "formats.export": "export_formats",
    "targets.record": "Target",
    "targets.catalogue": "TARGETS get_target",
    "targets.matmul": "matmul dot",
    "targets.exp2": "exp2",
    "problems.result": "Result",
    "problems.mask": "Mask",
    "problems.attention": "Attention",
    "problems.gemm": "Gemm",
    "problems.rope": "Rope",
    "problems.rope_tables": "rope_tables",
    "problems.capture": "capture",
    "problems.generate_attention": "random_attention quantize_attention",
    "truth.answer": "truth",
    "pipelines.emulate": "emulate",
    "pipelines.recipes": "get_recipe",
    "pipelines.attention.recipe": "AttentionRecipe",
    "pipelines.gemm.recipe": "GemmRecipe",
    "problems.generate_gemm": "random_gemm quantize_gemm",
    "pipelines.rope.recipe": "RopeRecipe",
    "pipelines.attention.trace": "trace",
    "verdict.check": "check",
    "verdict.verdict": "Verdict",
    "verdict.shortcuts": "SHORTCUTS",
    "faults.assertion": "assert_ok",
    "verdict.budget": "budget",
    "verdict.budget_record": "Budget Budgets",
    "faults.explain": "explain",
    "faults.fault": "Fault",
    "faults.catalogue": "inject register_fault",
    "faults.coverage": "coverage",
    "files.golden": "Golden save load",
    "files.outputs": "read_output",
    "files.inputs": "read_inputs",
    "files.export": "export",
    "problems.ck_attention": "ck_attention",
    "pipelines.attention.suited": "suited_to",
    "suites.write": "write_suite",
    "suites.check": "check_suite",
    "pipelines.rope.cbtable": "read_cbtable",
    "probe.fit": "probe NoModelFits",
    "targets.target_file": "save_target",
    "probe.identify": "identify",
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names.split()}
_SUBPACKAGES = ("tensix", "tiles", "plots", "testing")
__all__ = sorted(_MODULE_OF)


class _Package(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"lpemu.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'lpemu' has no attribute {name!r}")
        value = getattr(importlib.import_module(f"lpemu.{_MODULE_OF[name]}"), name)
        setattr(self, name, value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackages `truth` and `probe` would hide the functions of those names.
        if not (name in _MODULE_OF and isinstance(value, types.ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *__all__})


sys.modules[__name__].__class__ = _Package
