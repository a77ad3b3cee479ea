"""Compiling with XLA in a third of the time, into slower code."""

import functools
from contextlib import contextmanager
from unittest import mock

import jax
from jax._src import compiler

from support import turns

# XLA's older emitters write LLVM's IR directly, where the newer ones go through MLIR.
_OLDER_EMITTERS = {"xla_cpu_use_fusion_emitters": False}


@functools.cache
def _has_older_emitters():
    try:
        jax.jit(abs, compiler_options=_OLDER_EMITTERS).lower(1.0).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


@contextmanager
def compiling_quickly():
    """Skips LLVM's optimizer. Without `--every-case`, it also takes the older emitters."""
    more = turns.amount(_OLDER_EMITTERS, {}) if _has_older_emitters() else {}

    def options(*given, env_options_overrides=None, usual=compiler.get_compile_options, **named):
        return usual(*given, env_options_overrides=more | (env_options_overrides or {}), **named)

    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        with mock.patch.object(compiler, "get_compile_options", options):
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)
        jax.clear_caches()
