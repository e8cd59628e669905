"""The layers as standard ONNX operators."""

import onnxruntime
import torch
from torch import nn
from torch.testing import assert_close

import convdispatch.torch as cdt


class Branches(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def test_every_kind_of_layer_runs_in_onnx_runtime_with_any_batch_size():
    table = [[0, 3], [1], [2, 1]]
    model = Branches(
        [
            cdt.LocallyConnected(4, 6, (3, 2), (7, 4), stride=(2, 1), padding=1, groups=2),
            cdt.LocallyConnected(4, 3, 2, (4, 7), connections=table, channels_last=True),
            cdt.TiledConv(4, 2, 3, (3, 2), padding="same", padding_mode="symmetric", dilation=2),
            cdt.InterpolatedConv(4, 6, 3, (3, 2), groups=2, padding=1, nodes=[[1, 2.5, 5], [0, 2]]),
            cdt.Conv(4, 3, (3, 3), padding=[(2, 0), (-1, 1)], connections=table),
            cdt.Conv(
                4, 2, (2, 2), padding=1, stride=2, padding_mode=("circular", "zeros"), bias=False
            ),
            cdt.ConvTranspose(4, 2, (3, 3), stride=2, padding=1, output_padding=1),
            cdt.ConvTranspose(4, 2, (4, 4), stride=2, padding=1, padding_mode="reflect"),
        ]
    ).eval()
    program = torch.onnx.export(
        model, (torch.randn(2, 4, 7, 4),), dynamic_shapes=({0: "batch"},), verbose=False
    )
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    x = torch.randn(3, 4, 7, 4)
    actual = session.run(None, {"x": x.numpy()})
    assert_close(list(map(torch.from_numpy, actual)), model(x))
