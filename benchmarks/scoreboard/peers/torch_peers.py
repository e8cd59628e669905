"""PyTorch, on the CPU or through cuDNN, in both of its layouts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, singledispatch
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...pooling import BiasGradient, Pooling
from ...workload import Arrays, Convolution, Workload
from ..measurement import Peer

LAYOUTS = {"torch": False, "torch channels-last": True}


@singledispatch
def iter_peers(workload: Workload, operation: str, arrays: Arrays) -> Iterator[Peer]:
    return iter(())


@iter_peers.register
def _(workload: Convolution, operation: str, arrays: Arrays) -> Iterator[Peer]:
    by_sharing = {
        "shared": _iter_shared_peers,
        "tiled": _iter_tiled_peers,
        "local": _iter_local_peers,
    }
    x, w, grad = (torch.from_dlpack(arrays[name]) for name in ("x", "w", "grad"))
    return by_sharing[workload.sharing](workload, operation, x, w, grad)


@iter_peers.register
def _(layer: Pooling, operation: str, arrays: Arrays) -> Iterator[Peer]:
    """The maximum's gradient is handed the indices that the forward pass saved, untimed."""
    extra = int(layer.rank == 1)
    window, stride = ([1] * extra + [n] * layer.rank for n in (layer.window, layer.stride))
    geometry = (window, stride, [0] * extra + [layer.padding] * layer.rank)
    name = f"{operation.removesuffix('_grad')}{len(window)}d"

    for layout, channels_last in LAYOUTS.items():
        x, grad = (torch.from_dlpack(arrays[key]) for key in ("x", "grad"))
        x, grad = (to_layout(t.unsqueeze(2) if extra else t, channels_last) for t in (x, grad))
        call = partial(getattr(functional, name), x, *geometry)
        if operation == "max_pool_grad":
            backward = getattr(torch.ops.aten, f"{name}_with_indices_backward")
            indices = call(return_indices=True)[1]
            call = partial(backward, grad, x, *geometry, [1] * len(window), False, indices)
        elif operation == "avg_pool_grad":
            backward = getattr(torch.ops.aten, f"{name}_backward")
            call = partial(backward, grad, x, *geometry, False, True, None)
        yield Peer(layout, call, lambda result: result.squeeze(2) if extra else result)


@iter_peers.register
def _(workload: BiasGradient, operation: str, arrays: Arrays) -> Iterator[Peer]:
    for name, channels_last in LAYOUTS.items():
        grad = to_layout(torch.from_dlpack(arrays["grad"]), channels_last)
        yield Peer(name, partial(grad.sum, (0, *range(2, grad.ndim))))


def to_layout(tensor: Tensor, channels_last: bool) -> Tensor:
    """A tensor of two or three spatial axes, in the given memory format."""
    last = torch.channels_last_3d if tensor.ndim == 5 else torch.channels_last
    return tensor.clone(memory_format=last if channels_last else torch.contiguous_format)


def _iter_shared_peers(layer: Convolution, operation: str, *tensors: Tensor) -> Iterator[Peer]:
    # Only images have a channels-last format, so a signal becomes an image of one row.
    extra = int(layer.rank == 1)
    stride = [1] * extra + [layer.stride] * layer.rank
    padding = [0] * extra + [layer.padding] * layer.rank
    geometry = (stride, padding, [1] * len(stride), False, [0] * len(stride), layer.groups)

    def restore(result: Tensor) -> Any:
        return result.squeeze(2) if extra else result

    def gradient(index: int, x: Tensor, w: Tensor, grad: Tensor) -> Any:
        output_mask = [index == 0, index == 1, False]
        return torch.ops.aten.convolution_backward(grad, x, w, None, *geometry, output_mask)[index]

    for name, channels_last in LAYOUTS.items():
        x, w, grad = (to_layout(t.unsqueeze(2) if extra else t, channels_last) for t in tensors)
        if operation in ("input_grad", "kernel_grad"):
            yield Peer(
                name, partial(gradient, int(operation == "kernel_grad"), x, w, grad), restore
            )
        else:
            yield Peer(name, partial(torch.convolution, x, w, None, *geometry), restore)


def _iter_tiled_peers(
    layer: Convolution, operation: str, x: Tensor, w: Tensor, grad: Tensor
) -> Iterator[Peer]:
    """One strided convolution per tile phase, of images at stride 1."""
    tiles = layer.tiles
    phases = list(product(range(tiles), repeat=2))
    padding = layer.padding

    def forward(x: Tensor, *kernels: Tensor, memory_format: torch.memory_format) -> Tensor:
        padded = functional.pad(x, [padding] * 4)
        y = torch.empty_like(grad, memory_format=memory_format)
        for (i, j), kernel in zip(phases, kernels, strict=True):
            y[:, :, i::tiles, j::tiles] = torch.conv2d(padded[:, :, i:, j:], kernel, stride=tiles)
        return y

    def join(gradients: tuple[Tensor, ...]) -> Tensor:
        return torch.stack(gradients, dim=-1).reshape(w.shape)

    for name, last in LAYOUTS.items():
        memory_format = torch.channels_last if last else torch.contiguous_format
        yield _make_autograd_peer(
            f"{name} per phase",
            operation,
            partial(forward, memory_format=memory_format),
            to_layout(x, last),
            [to_layout(w[..., i, j], last) for i, j in phases],
            to_layout(grad, last),
            join,
        )


def _iter_local_peers(
    layer: Convolution, operation: str, x: Tensor, w: Tensor, grad: Tensor
) -> Iterator[Peer]:
    """Windows of images, then one matrix product per position. The kernel is arranged untimed."""

    def with_einsum(x: Tensor, w: Tensor) -> Tensor:
        windows = x.unfold(2, layer.kernel, layer.stride).unfold(3, layer.kernel, layer.stride)
        return torch.einsum("ncijkl,ijockl->noij", windows, w)

    def with_bmm(x: Tensor, w: Tensor) -> Tensor:
        columns = functional.unfold(x, layer.kernel, stride=layer.stride)
        matrices = w.flatten(3).flatten(0, 1)
        products = torch.bmm(columns.permute(2, 0, 1).contiguous(), matrices.mT)
        return products.permute(1, 2, 0).unflatten(2, layer.output_size)

    by_position = w.movedim(0, 2).contiguous()
    for name, forward in {"torch unfold+einsum": with_einsum, "torch unfold+bmm": with_bmm}.items():
        yield _make_autograd_peer(
            name, operation, forward, x, [by_position], grad, lambda dw: dw[0].movedim(2, 0)
        )


def _make_autograd_peer(
    name: str,
    operation: str,
    forward: Callable[..., Tensor],
    x: Tensor,
    kernels: list[Tensor],
    grad: Tensor,
    join: Callable[[tuple[Tensor, ...]], Tensor],
) -> Peer:
    """A gradient times the backward pass alone, which reuses whatever `forward` saved."""
    if operation not in ("input_grad", "kernel_grad"):
        return Peer(name, partial(forward, x, *kernels), Tensor.detach)
    x, *kernels = (tensor.detach() for tensor in (x, *kernels))
    leaves = [leaf.requires_grad_() for leaf in ([x] if operation == "input_grad" else kernels)]
    backward = partial(torch.autograd.grad, forward(x, *kernels), leaves, grad, retain_graph=True)
    if operation == "input_grad":
        return Peer(name, backward, lambda gradients: gradients[0])
    return Peer(name, backward, join)
