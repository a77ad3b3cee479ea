"""What is known of a model without running it.

`survey` walks the rewritten code without tensors, to tell `convert` which blocks are worth
rewriting and `report` what will happen. `pairs` does the same for `fold`.
"""
