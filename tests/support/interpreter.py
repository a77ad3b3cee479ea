"""Spares Triton's interpreter two kinds of work that have no effect on what a kernel does."""

import dataclasses

from triton.runtime import interpreter


def hasten():
    # It repeats each integer operation in 64 bits, for an assertion that only `debug` turns on.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches all of `triton.language` again for each call of a function such as `tl.sum`.
    # Once for each module of such functions and each launch is enough.
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if (module := id(function.__globals__)) not in scopes:
            scopes[module] = patch(function)
        return scopes[module]

    def launch_afresh(*arguments, **options):
        scopes.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
