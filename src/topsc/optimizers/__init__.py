"""`topsc.fuse` for the optimizers of `torch.optim`."""
