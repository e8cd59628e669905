"""The calls that are timed: a training step or an inference, in each implementation."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import convdispatch.torch as cdt

#: Returns the tensors that are checked: the output, and then any gradients.
type Call = Callable[[], list[Tensor]]

LAYOUTS = ("channels first", "channels last")


def copy_to_layout(model: nn.Module, x: Tensor, layout: str) -> tuple[nn.Module, Tensor]:
    model = copy.deepcopy(model)
    if layout == "channels first":
        return model, x
    memory_format = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    return model.to(memory_format=memory_format), x.to(memory_format=memory_format)


def make_training_step(model: nn.Module, x: Tensor) -> Call:
    """Forward, backward and an SGD update, whose rate of zero keeps every step the same."""
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.0)

    def run_step() -> list[Tensor]:
        torch.manual_seed(0)
        optimizer.zero_grad()
        y = model(x)
        labels = torch.zeros_like(y[:, 0], dtype=torch.int64)
        nn.functional.cross_entropy(y, labels).backward()
        optimizer.step()
        return [y.detach(), *(parameter.grad for parameter in model.parameters())]

    return run_step


def make_inference(model: Callable[[Tensor], Tensor], x: Tensor) -> Call:
    return torch.inference_mode()(lambda: [model(x)])


def make_onnx_runtime_model(model: nn.Module, x: Tensor) -> Callable[[Tensor], Tensor]:
    import onnxruntime

    program = torch.onnx.export(model, (x,), dynamic_shapes=({0: "batch"},), verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])


def make_training_calls(model: nn.Module, x: Tensor, peers: list[str]) -> dict[str, Call]:
    """By "implementation" or "implementation, layout"."""
    calls = {}
    for name, transform in {"PyTorch": lambda m: m, "convdispatch": cdt.convert}.items():
        for layout in LAYOUTS:
            clone, images = copy_to_layout(model, x, layout)
            calls[f"{name}, {layout}"] = make_training_step(transform(clone), images)
    if "torch.compile" in peers:
        clone, images = copy_to_layout(model, x, "channels last")
        # Inductor's own random numbers would drop other units than the reference's.
        compiled = torch.compile(clone, options={"fallback_random": True})
        calls["torch.compile"] = make_training_step(compiled, images)
    return calls


def make_inference_factories(
    model: nn.Module, example: Tensor, peers: list[str]
) -> dict[str, Callable[[Tensor], Call]]:
    """For each implementation, a function from a batch of any size to its call."""
    model.eval()
    channels_last_model, _ = copy_to_layout(model, example, "channels last")

    def make_channels_last(module: nn.Module, x: Tensor) -> Call:
        return make_inference(module, copy_to_layout(nn.Identity(), x, "channels last")[1])

    factories = {
        "PyTorch, channels first": partial(make_inference, model),
        "PyTorch, channels last": partial(make_channels_last, channels_last_model),
        "convdispatch": partial(make_inference, cdt.freeze(model, (example,))),
    }
    if "ONNX Runtime" in peers:
        factories["ONNX Runtime"] = partial(make_inference, make_onnx_runtime_model(model, example))
    if "torch.compile" in peers:
        compiled = torch.compile(channels_last_model, dynamic=False, options={"freezing": True})
        factories["torch.compile"] = partial(make_channels_last, compiled)
    return factories
