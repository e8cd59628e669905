"""Write the stored-data fixtures of one format version, with that version's code on the path.

    python tests/stored/write_fixtures.py tests/stored/version_1    # With commit a720f5a.

Fixtures are never rewritten: later releases must load them as they are.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch

import convdispatch as cd
import convdispatch.torch as cdt
from convdispatch.structured import RecurrentLabeler


class EveryOperator(torch.nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        w = self.layers["conv"].weight
        y = cd.conv(x, w, stride=(2, 1), padding="same", backend="numpy")
        upsampled = cd.conv_transpose(y, w, stride=2, output_padding=1)
        return (
            *(layer(x) for layer in self.layers.values()),
            upsampled,
            cd.conv_input_grad(y, w, x.shape, stride=(2, 1), padding="same"),
            cd.conv_kernel_grad(y, x, w.shape, stride=(2, 1), padding="same", per_sample=True),
            cd.conv_transpose_input_grad(upsampled, w, y.shape, stride=2),
            cd.conv_transpose_kernel_grad(upsampled, y, w.shape, stride=2),
            cd.bias_grad(y, (4,)),
            cd.max_pool_grad(
                cd.max_pool(x, 3, stride=2, ceil_mode=True), x, 3, stride=2, ceil_mode=True
            ),
            cd.avg_pool_grad(
                cd.avg_pool(x, 2, padding=1, count_include_pad=False), x.shape, 2, padding=1
            ),
        )


def make_layers():
    return torch.nn.ModuleDict(
        {
            "conv": cdt.Conv(3, 4, (3, 3), stride=2, padding=1, padding_mode="reflect"),
            "table": cdt.Conv(3, 2, (3, 3), connections=np.tri(2, 3, 1, dtype=bool), bias=False),
            "lists": cdt.Conv(3, 2, (2, 2), connections=[[2, 0], [1]], backend="numpy"),
            "tiled": cdt.TiledConv(3, 3, (3, 3), tiles=2, groups=3, padding="same"),
            "local": cdt.LocallyConnected(3, 2, 3, input_size=(8, 8), stride=2),
        }
    )


def write_fixtures(directory):
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(2, 3, 8, 8), (4, 3, 3, 3)])
    labeler = RecurrentLabeler(2, hidden_channels=4, updates=5, random_state=0, verbose=False)
    objects = {
        "labeler": labeler.fit(x, (x[:, 0] > 0).astype(int)),
        "kernel": cd.prepare(w),
        "tensor_kernel": cd.prepare(torch.from_numpy(w).bfloat16()),
        "operator": cd.conv_operator(w, x.shape, stride=2, padding=1, padding_mode="wrap"),
        "table_operator": cd.conv_operator(
            w, x.shape[1:], connections=np.tri(4, 3, dtype=bool), backend="scipy"
        ),
        "layers": make_layers(),
    }
    objects["normal_operator"] = objects["operator"].H @ objects["operator"]
    for name, value in objects.items():
        (directory / f"{name}.pickle").write_bytes(pickle.dumps(value))
    layers, tensor = objects["layers"], torch.from_numpy(x)
    torch.save(layers.state_dict(), directory / "state_dict.pt")
    program = torch.export.export(EveryOperator(layers), (tensor,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of the machine that wrote it.
    torch.export.save(program, directory / "program.pt2")

    outputs = EveryOperator(layers)(tensor)
    np.savez_compressed(
        directory / "expected.npz",
        x=x,
        labeler=labeler.predict_proba(x),
        kernel=cd.conv(x, objects["kernel"]),
        tensor_kernel=cd.conv(tensor, objects["tensor_kernel"]),
        operator=objects["operator"] @ x.ravel(),
        table_operator=objects["table_operator"] @ x[0].ravel(),
        normal_operator=objects["normal_operator"] @ x.ravel(),
        **{f"output_{i}": output.detach() for i, output in enumerate(outputs)},
    )


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
