"""PyTorch's private names stand in two modules, and bnorm is right without any of them."""

import ast
from pathlib import Path

import torch
from torch import nn

import bnorm.torch as bt
from bnorm.torch import compat
from support import turns, warm

# Between them these reach every fallback. The other tests also check what is fused or saved.
WITHOUT_PRIVATE_NAMES = [
    "test_compat.py::test_only_the_variable_makes_fallbacks_serve",
    "test_functional.py::test_derivatives_of_every_order_and_mode",
    "test_functional.py::test_torch_func",
    "test_functional.py::test_a_dispatch_mode_sees_the_operators",
    "test_functional.py::test_the_same_bits_as_from_numpy",
    "test_layers.py::test_pytorchs_error_inputs",
    "test_layers.py::test_checkpointing_updates_once",
    "test_layers.py::test_every_call_shows_in_the_profiler",
    "test_layers.py::test_a_pruned_layer",
    "test_life.py::test_frozen_layers_stay_so",
    "test_life.py::test_recompute_with_checkpoints_and_changed_tensors",
    "test_life.py::test_recalibration_takes_any_signature",
    "test_memory.py::test_storage_that_has_gone_since_the_last_call",
    "test_graphs.py::test_exported_graphs_hold_standard_operators",
    "test_graphs.py::test_an_fx_graph_holds_pytorchs_layers",
]


def test_only_the_variable_makes_fallbacks_serve():
    assert len(compat.missing) > 25 if compat.PUBLIC_ONLY else not compat.missing


def test_the_fallbacks():
    tests = [Path(__file__).parent / name for name in WITHOUT_PRIVATE_NAMES]
    options = "-q", "-p", "no:cacheprovider", *["--first-case"] * turns.amount(1, 0)
    warm.run("-m", "pytest", *options, *tests, BNORM_TORCH_API="public")


def test_no_other_module_uses_a_private_name():
    owners = torch, torch._C, torch.ones(()), nn.BatchNorm2d(1), nn.Conv2d(1, 1, 1), torch.compiler
    private = {n for owner in owners for n in dir(owner) if n[0] == "_" and not n.endswith("__")}
    used = set()
    for path in Path(bt.__file__).parents[1].rglob("*.py"):
        if path.name in ("compat.py", "tables.py") or "torch" not in (source := path.read_text()):
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                names = [*node.module.split("."), *(alias.name for alias in node.names)]
                used |= {(path.name, name) for name in names if name.startswith("_")}
            is_theirs = isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"
            if is_theirs and node.attr in private:
                used.add((path.name, node.attr))
    # The one is imported for the type checker alone, and the other is overridden.
    assert used == {("layers.py", "_BatchNorm"), ("layers.py", "_check_input_dim")}
