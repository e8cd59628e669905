"""ONNX Runtime, for inference: the kernel is a constant that it packs when the session opens."""

from __future__ import annotations

from collections.abc import Iterator
from functools import singledispatch
from typing import Any

import onnxruntime
from onnx import NodeProto, TensorProto, helper, numpy_helper

import convdispatch as cd

from ...workload import Arrays, Convolution, Workload
from ..measurement import Peer


@singledispatch
def iter_peers(workload: Workload, operation: str, arrays: Arrays) -> Iterator[Peer]:
    return iter(())


@iter_peers.register
def _(workload: Convolution, operation: str, arrays: Arrays) -> Iterator[Peer]:
    # It has no float64 convolution, and no unshared one.
    if (operation, workload.sharing, workload.dtype) == ("inference", "shared", "float32"):
        node = helper.make_node(
            "Conv",
            ["x", "w"],
            ["y"],
            strides=[workload.stride] * workload.rank,
            pads=[workload.padding] * 2 * workload.rank,
            group=workload.groups,
        )
        yield make_single_node_peer(node, arrays["x"], w=arrays["w"])


def make_single_node_peer(node: NodeProto, x: Any, **constants: Any) -> Peer:
    """A model of one node from float32 "x" to "y"."""
    graph = helper.make_graph(
        [node],
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cd.get_num_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return Peer("onnxruntime", lambda: session.run(None, {"x": x})[0])
