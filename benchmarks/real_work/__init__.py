"""What a norm costs in real work: small batches, changing shapes, inference and the first step.

`python -m benchmarks.real_work` prints the page of results. All figures are against eager PyTorch
with the default allocator.
"""
