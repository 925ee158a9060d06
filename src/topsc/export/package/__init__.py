"""An exported module as a folder that pip installs and that `kernels` loads, with a test of its own."""
