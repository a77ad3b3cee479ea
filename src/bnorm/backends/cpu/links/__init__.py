"""What all links with a convolution have in common, whichever convolution that is.

A vector holds one position of a block of channels. `edges` brings such vectors from a tensor into a
buffer and back, and does the work of the norms and activations on the way. What happens between the
buffers is up to `stencil` or `pointwise`. `vectors` has the stages before and after that, `moving`
the functions for tensors whose blocks are not contiguous, and `program` makes a job of them all.
"""
