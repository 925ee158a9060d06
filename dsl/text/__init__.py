"""What the printers of specs, kernels and Python modules share."""
