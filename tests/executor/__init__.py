"""Runs the PTX that a GPU would get, on the CPU, through Triton's own compiler and launcher.

`ptx` parses a kernel, `instructions` translates each kind of instruction to C, `driver.c` stands in
for libcuda and schedules the warps, and `device` connects them to Triton.

It shows wrong results, missing barriers, and misaligned or stray accesses. It shows nothing of
speed, streams, graph capture or ptxas. The lanes of a warp run in step, and approximate
instructions such as `ex2.approx` are more exact here than in hardware.
"""
