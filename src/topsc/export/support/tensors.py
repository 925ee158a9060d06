"""How an exported module lays out tensors, and hands them to autograd."""

SOURCE = '''
def _order(tensor):
    """Its axes from the outermost in memory. One of size 1 or stride 0 stays beside its neighbour."""
    if tensor.is_contiguous():
        return list(range(tensor.ndim))
    axes, strides = range(tensor.ndim), tensor.stride()
    order = sorted((axis for axis in axes if tensor.shape[axis] > 1 and strides[axis]), key=lambda axis: -strides[axis])
    if order == sorted(order):
        return list(axes)
    for axis in reversed(axes):
        if axis not in order:
            before = order.index(axis + 1) if axis + 1 in order else order.index(max(order)) + 1
            order.insert(before if axis else 0, axis)
    return order


def _empty(shape, order, dtype, device):
    strides, step = [1] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _channel_order(*sources):
    """Channels-last if the tensors whose channels a result takes are, else contiguous."""
    last = [0, *range(2, sources[0].ndim), 1]
    orders = [_order(x) for x in sources if x.shape[1] > 1 and _count(x.shape[2:]) > 1 and x.stride(1)]
    return last if orders and all(order == last for order in orders) else sorted(last)


def _are_dense(*tensors, order=None):
    """Whether they have no gaps, with this order of axes in memory. A kernel leaves out a tensor that is None."""
    return all(x is None or (x.permute(order) if order else x).is_contiguous() for x in tensors)


def _strides(tensor, rank):
    return (0,) * rank if tensor is None else tensor.stride()


def _misalignment(tensor):
    """A traced tensor has no address yet, and may get any."""
    return 0 if tensor is None else 1 if _is_traced() else tensor.data_ptr() % 16


def _bits(tensor):
    return None if tensor is None else tensor.view(torch.uint8)


def _view(op, tensor, shape):
    try:
        return tensor.view(shape)
    except (RuntimeError, ValueError):
        raise ValueError(f"{op}: no view() has the shape {list(shape)} at the strides {tensor.stride()}") from None


def _cotangent(value, shape, dtype, device):
    if value is None or value._is_zerotensor():
        return torch.zeros((), dtype=dtype, device=device).expand(shape)
    return value.to_dense().resolve_neg().reshape(shape)


def _kept_apart(ctx, *gradients):
    """Autograd copies a gradient that something else holds. A compiled graph holds nothing, so it gets copies."""
    if _is_traced():
        return [gradient if gradient is None else gradient.clone() for gradient in gradients]
    ctx.overlapping = gradients
    return gradients


def _mark_constants(ctx, *results):
    """Each result comes with the places of the inputs that it depends on."""
    needed = ctx.needs_input_grad
    ctx.mark_non_differentiable(*[result for result, places in results if not any(needed[p] for p in places)])


def _first_order_only(op):
    if torch.is_grad_enabled():
        raise NotImplementedError(f"{op}: an exported op has no second derivative; topsc.load gives one that does")
'''
