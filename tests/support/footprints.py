"""Measures the memory that a call holds: at its peak, and for its backward pass."""

from contextlib import contextmanager

import torch


def peak_bytes(function, *arguments):
    """The most that a warm call holds at once, beyond its arguments."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function(*arguments)
    held = peak = 0
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


@contextmanager
def saving():
    """Gives the bytes of each storage that autograd saves meanwhile, by its address."""
    found, alive = {}, []

    def pack(tensor):
        alive.append(tensor.untyped_storage())
        found[alive[-1].data_ptr()] = alive[-1].nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield found


def saved_bytes(function, *arguments):
    with saving() as found:
        function(*arguments)
    return sum(found.values())
