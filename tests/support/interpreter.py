"""Spares Triton's interpreter work that has no effect on what a kernel does."""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter


def _skip_overflow_checks():
    """It repeats each integer operation in 64 bits, for an assertion that only `debug` turns on."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_once_in_a_launch():
    """It patches all of `triton.language` again for each call of a function such as `tl.sum`.

    Once for each module of such functions and each launch is enough.
    """
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if (module := id(function.__globals__)) not in scopes:
            scopes[module] = patch(function)
        return scopes[module]

    def launch_afresh(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _remembering(function, key):
    results = {}

    def remembered(*arguments):
        if (known := results.get(name := key(*arguments))) is None:
            known = results[name] = function(*arguments)
        return known

    return remembered


def _describe_each_type_once():
    """It works out each result's type and shape anew, which takes longer than the arithmetic."""

    def attributes(kind, key):
        def of_a_new_one(*arguments, initialize=kind.__init__):
            initialize(new := object.__new__(kind), *arguments)
            return vars(new)

        return _remembering(of_a_new_one, key)

    of_a_block = attributes(tl.block_type, lambda element, shape: (element.name, *map(int, shape)))
    of_a_tensor = attributes(tl.tensor, lambda handle, kind: kind.name)
    tl.block_type.__init__ = lambda self, *given: vars(self).update(of_a_block(*given))
    tl.tensor.__init__ = lambda self, handle, type: vars(self).update(
        of_a_tensor(None, type), handle=handle
    )
    interpreter._get_np_dtype = _remembering(interpreter._get_np_dtype, lambda kind: kind.name)

    semantic = interpreter.interpreter_semantic
    broadcast = semantic.broadcast_impl_value
    shape = _remembering(lambda t: tuple(map(int, t.shape)), lambda t: t.type.name)
    semantic.broadcast_impl_value = lambda a, b: (a, b) if shape(a) == shape(b) else broadcast(a, b)


def hasten():
    _skip_overflow_checks()
    _patch_once_in_a_launch()
    _describe_each_type_once()
