"""Bad calls get the documented error, with its cause and fix, before any backend is chosen."""

import re

import numpy as np
import pytest
import scipy.sparse

import convdispatch as cd

X, W, Y = np.ones((2, 4, 8, 8)), np.ones((6, 4, 3, 3)), np.ones((2, 6, 6, 6))
LISTS = [[0, 1, 2, 3]] * 6

BAD_CONV = [
    (ValueError, "stride is 0", {"stride": 0}),
    (ValueError, "stride is (1, -1)", {"stride": (1, -1)}),
    (ValueError, "one per spatial axis", {"stride": (1, 1, 1)}),
    (ValueError, "one per spatial axis", {"stride": ()}),
    (TypeError, "stride takes integers, but got 2.0", {"stride": 2.0}),
    (TypeError, "stride takes integers", {"stride": (1, 1.0)}),
    (TypeError, "stride takes integers", {"stride": True}),
    (TypeError, "stride takes integers", {"stride": None}),
    (TypeError, "stride takes integers", {"stride": "2"}),
    (ValueError, "dilation is 0", {"dilation": 0}),
    (ValueError, "wider than the padded input", {"dilation": 4}),
    (ValueError, "wider than the padded input", {"padding": -3}),
    (ValueError, "'valid', 'same', 'full', 'causal'", {"padding": "half"}),
    (ValueError, "padding_mode='reflect'", {"padding": "reflect"}),
    (ValueError, "per spatial axis", {"padding": (1, 1, 1, 1)}),
    (ValueError, "(before, after)", {"padding": [(1, 2, 3), (1, 1)]}),
    (TypeError, "padding takes integers", {"padding": 0.5}),
    (ValueError, "padding_mode is 'linear'", {"padding_mode": "linear"}),
    (ValueError, "'shared', 'tiled', 'local'", {"sharing": "unshared"}),
    (TypeError, "sharing is None", {"sharing": None}),
    (ValueError, "groups is 0", {"groups": 0}),
    (ValueError, "groups is 4", {"groups": 4}),
    (ValueError, "expects 8", {"groups": 2}),
    (TypeError, "groups takes integers", {"groups": 1.0}),
    (TypeError, "channels_last must be True or False", {"channels_last": "yes"}),
    (ValueError, "channels_last=False", {"channels_last": True}),
    (ValueError, "channels_last=True", {"x": np.ones((2, 8, 8, 4))}),
    (ValueError, "groups=2", {"x": np.ones((2, 8, 9, 9))}),
    (ValueError, "x has shape (8, 8)", {"x": np.ones((8, 8))}),
    (ValueError, "x has shape ()", {"x": 1.0}),
    (ValueError, "only the batch axis may be empty", {"x": np.ones((2, 4, 0, 8)), "padding": 2}),
    (ValueError, "not a rectangular array", {"x": [[1.0, 2.0], [3.0]]}),
    (ValueError, "correlate", {"x": np.ones((8, 8)), "w": np.ones((3, 3))}),
    (ValueError, "must not be empty", {"w": np.ones((6, 4, 0, 3))}),
    (ValueError, "pass sharing=", {"w": np.ones((6, 4, 3, 3, 2, 2))}),
    (ValueError, "*tiles", {"w": np.ones((6, 4, 3, 3, 2)), "sharing": "tiled"}),
    (ValueError, "has (6, 6)", {"w": np.ones((6, 5, 6, 4, 3, 3)), "sharing": "local"}),
    (ValueError, "bias has shape (4,)", {"bias": np.ones(4)}),
    (ValueError, "bias has shape ()", {"bias": 1.0}),
    (ValueError, "bias has shape (6, 2, 1)", {"bias": np.ones((6, 2, 1))}),
    (ValueError, "bias has shape (1, 6, 1, 1)", {"bias": np.ones((1, 6, 1, 1))}),
    (ValueError, "dtype=bool", {"connections": np.ones((6, 4), int)}),
    (ValueError, "dtype=bool", {"connections": [[1, 0, 1, 1]] * 6}),
    (ValueError, "repeated", {"connections": [[0, 3, 3, 1]] * 6}),
    (ValueError, "negative", {"connections": [[0, 3, -1, 1]] * 6}),
    (ValueError, "for 5 output channels", {"connections": LISTS[:5]}),
    (ValueError, "longest list", {"connections": [[0, 3]] * 6}),
    (ValueError, "expects 5", {"connections": [[0, 1, 2, 4]] * 6}),
    (ValueError, "place of groups", {"connections": LISTS, "groups": 2}),
    (ValueError, "rows differ", {"connections": [[True] * 4] * 5 + [[True]]}),
    (TypeError, "connections must be", {"connections": [0, 1, 2, 3]}),
    (TypeError, "x has dtype <U1", {"x": np.full(X.shape, "1")}),
    (TypeError, "w has dtype object", {"w": W.astype(object)}),
    (TypeError, "x has dtype datetime64", {"x": np.zeros(X.shape, "datetime64[s]")}),
    (TypeError, "bias has dtype", {"bias": ["a"] * 6}),
    (TypeError, "is a NoneType", {"w": None}),
    (TypeError, "dense array", {"x": scipy.sparse.csr_array(np.eye(3))}),
    (TypeError, "x.filled(", {"x": np.ma.masked_equal(X, 0)}),
    (TypeError, "x.filled(", {"x": list(np.ma.masked_equal(X, 0))}),
    (TypeError, "w.filled(", {"w": np.ma.masked_equal(W, 0)}),
    (TypeError, "bias.filled(", {"bias": np.ma.ones(6)}),
    (ValueError, "out has shape (6, 6, 6)", {"out": Y[0].copy()}),
    (TypeError, "out has dtype float32", {"out": Y.astype(np.float32)}),
    (TypeError, "out must be a NumPy or CuPy array", {"out": Y.tolist()}),
    (ValueError, "read-only", {"out": np.broadcast_to(0.0, Y.shape)}),
]


@pytest.mark.parametrize("backend", [None, "scipy", "no-such-backend"])
@pytest.mark.parametrize(("error", "words", "arguments"), BAD_CONV)
def test_conv(error, words, arguments, backend):
    with pytest.raises(error, match=re.escape(words)):
        cd.conv(**{"x": X, "w": W, **arguments}, backend=backend)


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("[(1, 2)]", lambda: cd.conv(X[:, :, 0], W[:, :, 0], padding=(1, 2))),
        ("grad has shape (2, 6, 6, 6)", lambda: cd.conv_input_grad(Y, W, X.shape, stride=2)),
        ("grad has shape (1, 6, 6, 6)", lambda: cd.conv_kernel_grad(Y[:1], X, W.shape)),
        ("grad has shape (6, 6, 6)", lambda: cd.conv_input_grad(Y[0], W, X.shape)),
        ("input_shape has shape (8, 8)", lambda: cd.conv_input_grad(Y, W, (8, 8))),
        ("no negative lengths", lambda: cd.conv_input_grad(Y, W, (-1, 4, 8, 8))),
        ("kernel_shape has shape (3, 3)", lambda: cd.conv_kernel_grad(Y, X, (3, 3))),
        ("y has 4 channels", lambda: cd.conv_transpose(X, W)),
        ("less than 2", lambda: cd.conv_transpose(Y, W, stride=2, output_padding=2)),
        ("at least 0", lambda: cd.conv_transpose(Y, W, stride=2, output_padding=-1)),
        ("only 13 to 14", lambda: cd.conv_transpose(Y, W, stride=2, output_size=15)),
        ("drop one", lambda: cd.conv_transpose(Y, W, stride=2, output_size=14, output_padding=1)),
        ("drop one", lambda: cd.conv_transpose(Y, W, stride=2, padding="same", output_padding=1)),
        ("use less", lambda: cd.conv_transpose(Y, W, padding=4)),
        ("bias has shape (6,)", lambda: cd.conv_transpose(Y, W, np.ones(6))),
        ("grad has length 8", lambda: cd.conv_transpose_input_grad(X, W, Y.shape, stride=2)),
        ("grad has shape (1,", lambda: cd.conv_transpose_kernel_grad(X[:1], Y, W.shape)),
        ("grad[None]", lambda: cd.bias_grad(Y[0, :, 0], (6,))),
        ("bias_shape is (4,)", lambda: cd.bias_grad(Y, (4,))),
        ("channel_axis=-1", lambda: cd.correlate(np.ones((8, 8, 3)), np.ones((3, 3)))),
        ("channel_axis is 3", lambda: cd.correlate(X[0], np.ones((3, 3)), channel_axis=3)),
        ("wider than the padded input", lambda: cd.output_size(2, 3)),
        ("one per spatial axis", lambda: cd.output_size((8, 8), (3, 3, 3))),
        ("expects 4", lambda: cd.conv_matrix(W, (3, 8, 8))),
        ("expects 4", lambda: cd.conv_operator(W, (3, 8, 8))),
        ("at least 1 thread", lambda: cd.set_num_threads(0)),
    ],
)
def test_other_functions(words, call):
    with pytest.raises(ValueError, match=re.escape(words)):
        call()


def test_wide_output_padding_needs_a_plain_shared_kernel():
    options = {"dilation": 3, "output_padding": 2}
    assert cd.conv_transpose(Y, W, **options).shape == (2, 4, 14, 14)
    for other in ({"padding_mode": "wrap"}, {"padding": "full"}):
        with pytest.raises(ValueError, match="output_padding"):
            cd.conv_transpose(Y, W, **options, **other)


def test_a_valid_call_does_not_validate_an_equal_but_invalid_one():
    cd.conv(X, W, stride=(2, 1), groups=1)
    for options in ({"stride": (2.0, 1)}, {"stride": (2, True)}, {"stride": (2, 1), "groups": 1.0}):
        with pytest.raises(TypeError):
            cd.conv(X, W, **options)


def test_an_array_in_place_of_its_shape():
    with pytest.raises(TypeError, match=r"kernel_shape is an array .* pass its \.shape"):
        cd.conv_kernel_grad(Y, X, W)


def test_an_operator_refuses_a_masked_vector():
    operator = cd.conv_operator(W, X.shape)
    for apply in (operator.matvec, operator.__matmul__):
        with pytest.raises(TypeError, match="filled"):
            apply(np.ma.ones(X.size))


def test_options_are_keyword_only():
    with pytest.raises(TypeError, match="positional"):
        cd.conv(X, W, None, 2)


@pytest.mark.parametrize(
    "call",
    [
        lambda: cd.conv(np.broadcast_to(1.0, (1000, 4, 10**5, 10**5)), W),
        lambda: cd.conv(np.broadcast_to(1, (1000, 4, 10**5, 10**5)), W.astype(int)),
        lambda: cd.conv(X, W, padding=10**7),
        lambda: cd.conv(X, W, padding=10**7, padding_mode="reflect"),
        lambda: cd.conv_transpose(Y, W, stride=10**7),
        lambda: cd.conv_matrix(W, (4, 10**6, 10**6)),
    ],
)
def test_impossible_sizes_are_refused_at_once(call, monkeypatch):
    # Planning a phase for each step of such a stride would take minutes.
    monkeypatch.setattr(
        "convdispatch_numba.planning.polyphase._make_transposed_phases",
        lambda *_: pytest.fail("planned"),
    )
    with pytest.raises(MemoryError, match=r"needs [\d,.]+ GiB"):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cd.conv(np.ones((1,) * 23), np.ones((1,) * 23)), "21 spatial axes.*limit is 20"),
        (lambda: cd.max_pool(np.ones((1,) * 23), 1), "21 spatial axes.*limit is 20"),
        (lambda: cd.conv(X, W, stride=2**62), r"stride is \d+, but .* at most 2\*\*48"),
        (lambda: cd.conv(X, W, dilation=2**62, padding="same"), "dilation is .* at most"),
        (lambda: cd.avg_pool(X, 2, stride=2**70), "stride is .* at most"),
        (lambda: cd.conv_transpose(Y, W, padding=-(2**62)), "padding is .* at most"),
    ],
)
def test_the_limits_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_calls_at_the_limits_work():
    assert cd.conv(np.ones((1,) * 22), np.ones((1,) * 22)).item() == 1
    assert cd.correlate([1, 2], [3, 4, 5], stride=2**48, dilation=2**47).tolist() == [2 * 4]
