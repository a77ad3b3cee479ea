"""Fusing a norm with what follows it, in a model that was not written for that.

A block's own methods are rewritten (`rewrite`) so that their calls and additions go through a
`Run`. There a norm's result waits in a `Box` for the next add or activation. Every other use of a
variable opens its box first, so no other code ever sees one. What a call does is decided when it is
made, from the module that is there and its hooks, so nothing goes stale when the model changes.
"""
