"""topsc compiles named tensor shapes to fused Triton kernels, forward and backward."""
