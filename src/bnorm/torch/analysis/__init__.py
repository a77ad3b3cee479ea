"""What is known of a model without running it.

`survey` walks the rewritten code without tensors, to tell `convert` which blocks are worth
rewriting. `chains` does the same for `report`, and `pairs` for `fold`.
"""
