"""JAX arrays give the results of NumPy arrays, eagerly and under `jit`."""

from random import Random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import convdispatch as cd
from convdispatch import conformance
from convdispatch.adapters.jax import _primitive
from convdispatch.backend import Backend
from convdispatch_numpy import backend as numpy_backend

NANS = np.where(np.eye(6, 8), np.float32(np.nan), 0)


class ThroughJax(conformance.Target):
    def __call__(self, function, a, b, third, out, **options):
        def run(a, b):
            return function(a, b, third, **options, backend=self.backend)

        with jax.enable_x64():
            return np.asarray(jax.jit(run)(jnp.asarray(a), jnp.asarray(b)))


@pytest.mark.parametrize("seed", range(60))
def test_random_calls_conform_under_jit(seed):
    call = conformance.draw_call(Random(seed))
    dtype = (
        call.dtype if isinstance(call.dtype, str) else "float32"
    )  # Mixed ones promote as in JAX.
    call = conformance.Call(
        call.function, call.x, call.w, call.options, dtype, bias=call.bias, out=None
    )
    call(ThroughJax("numpy", "im2col"))


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: cd.conv(x, np.ones((2, 3, 3, 2), np.float32), [1, 2], padding="same"),
        lambda x: cd.conv(x, cd.prepare(x[:, :, :2, :3]), stride=2),
        lambda x: cd.max_pool(x, 3, stride=2, ceil_mode=True),
        lambda x: cd.max_pool(x[0], (2, 2), padding=[(-1, 0), (1, -2)], channels_last=True),
        lambda x: cd.max_pool_grad(x[..., ::2, ::2], x, 2),
        lambda x: cd.max_pool(x, 3, stride=1, return_indices=True)[1].astype("float32"),
        lambda x: cd.convolve(x, abs(x[0, 0, :2, :4]), axes=(3, 1), padding_value=2.5),
        lambda x: cd.correlate(x[0, 0] + NANS, abs(x[1, 1, :3]), nan_policy="omit"),
        lambda x: cd.correlate(90 * x[0, 0, 0], x[1, 1, 1], dtype="uint8").astype("float32"),
        lambda x: cd.avg_pool(x, 3, padding=1, count_include_pad=False),
        lambda x: cd.avg_pool_grad(x[0], (3, 12, 16), (2, 2)),
        lambda x: cd.bias_grad(x, (3, 4, 3)),
        lambda x: cd.bias_grad(x, (8,), channels_last=True, per_sample=True),
        lambda x: cd.correlate(x[0], np.float32([[1, 2], [3, 4]]), channel_axis=0),
        lambda x: cd.correlate(x[0], x[1, 0, :2, :2], channel_axis=-1, padding_mode="reflect"),
    ],
)
def test_each_function_returns_a_jax_array_with_numpys_values(function, transform, normal):
    x = normal(2, 3, 6, 8, dtype=np.float32)
    result = transform(function)(jnp.asarray(x))
    assert isinstance(result, jax.Array) and result.dtype == jnp.float32
    assert_allclose(result, function(x), atol=1e-5)


def test_rounding_to_integers_under_jit_saturates_and_refuses_nan():
    convert = jax.jit(jax.vmap(lambda image: cd.correlate(image, [1.0], dtype=np.uint8)))
    assert_array_equal(convert(jnp.array([[-3, 0.5], [1.5, 300]])), [[0, 0], [2, 255]])
    with pytest.raises(jax.errors.JaxRuntimeError, match="holds NaN"):
        convert(jnp.array([[jnp.nan]])).block_until_ready()


def test_a_prepared_kernel_is_packed_once(monkeypatch, normal):
    algorithm, calls = numpy_backend.algorithms[0], []
    pack = algorithm.pack
    monkeypatch.setattr(algorithm, "pack", lambda *args: calls.append(1) or pack(*args))
    x, w = normal(2, 3, 9, dtype=np.float32), normal(4, 3, 3, dtype=np.float32)
    prepared = cd.prepare(jnp.asarray(w))
    layer = jax.jit(lambda x: cd.conv(x, prepared, backend="numpy"))
    for _ in range(3):
        assert_allclose(layer(x), conformance.oracle.conv(x, w), atol=1e-5)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("x_dtype", "w_dtype", "conv_dtype", "average_dtype"),
    [
        ("bfloat16", "bfloat16", "bfloat16", "bfloat16"),
        ("bfloat16", "float32", "float32", "bfloat16"),
        ("float16", "int32", "float16", "float16"),
        ("uint8", "float32", "float32", "float32"),
        ("uint8", "uint8", "int32", "float32"),
    ],
)
def test_dtypes_promote_as_in_jax_and_sums_are_wide(x_dtype, w_dtype, conv_dtype, average_dtype):
    x, w = jnp.full((1, 1, 1024), 16, x_dtype), jnp.ones((1, 1, 1024), w_dtype)
    y = jax.jit(cd.conv)(x, w)
    assert (y.dtype, y.item()) == (conv_dtype, 16384)
    average, maximum = (pool(x, (1024,)) for pool in (cd.avg_pool, cd.max_pool))
    assert jax.jit(lambda x: cd.bias_grad(x, (1,)))(x).item() == 16384
    assert (average.dtype, average.item(), maximum.dtype) == (average_dtype, 16, x_dtype)


def test_an_integer_result_past_32_bits_raises_unless_jax_has_64():
    x = jnp.full((1, 1, 4), 2**16)
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        cd.conv(x, x)
    with pytest.raises(Exception, match="jax_enable_x64"):
        jax.jit(cd.conv)(x, x).block_until_ready()
    with pytest.raises(OverflowError, match="w does not fit int32"):
        cd.conv(x, np.full((1, 1, 4), 2**32))
    with jax.enable_x64():
        assert cd.conv(x, x).item() == 2**34


def test_the_backend_of_the_tracing_context_runs_the_call_and_its_gradient():
    operations = []

    class Recording(type(numpy_backend.algorithms[0])):
        def run(self, problem, *arrays):
            operations.append(problem.operation)
            super().run(problem, *arrays)

    x, w = jnp.ones((1, 2, 8)), jnp.ones((2, 2, 3))
    with cd.use_backend(Backend("recording", (Recording(),))):
        _, pull_back = jax.vjp(jax.jit(lambda w: cd.max_pool(cd.conv(x, w), (2,))), w)
    jax.block_until_ready(pull_back(jnp.ones((1, 2, 3))))
    assert operations == ["forward", "kernel_grad"]


def test_bad_arguments_raise_while_tracing():
    x, w = jnp.ones((1, 2, 8)), jnp.ones((2, 2, 3))
    with pytest.raises(ValueError, match="1 channels on axis 1"):
        jax.eval_shape(cd.conv, x[:, :1], w)
    with pytest.raises(cd.BackendError, match="unknown backend"):
        jax.eval_shape(lambda x: cd.conv(x, w, backend="absent"), x)
    with pytest.raises(TypeError, match="immutable"):
        cd.conv(x, w, out=jnp.ones((1, 2, 6)))
    with pytest.raises(TypeError, match="dtype"):
        cd.conv(x, [[["a"]]])
    with pytest.raises(TypeError, match="mask"):
        cd.conv(x, np.ma.masked_less(np.ones((2, 2, 3)), 0))


def test_a_numpy_out_is_filled_and_explain_sees_the_call():
    x, w, out = jnp.ones((1, 2, 8)), jnp.ones((2, 2, 3)), np.empty((1, 2, 6), np.float32)
    assert cd.conv(x, w, out=out) is out
    assert_array_equal(out, 6)
    assert cd.max_pool(x, (3,), stride=1, return_indices=True, out=out)[0] is out
    assert_array_equal(out, 1)
    assert cd.explain(cd.conv, x, w).problem.y_shape == out.shape


def test_the_lowering_for_other_devices_gives_the_same_result(normal):
    x, w = (jnp.asarray(normal(*shape, dtype=np.float32)) for shape in [(1, 2, 8), (2, 2, 3)])
    (equation,) = [e for e in jax.make_jaxpr(cd.conv)(x, w).eqns if "operation" in e.params]
    on_host = jax.jit(lambda *arrays: _primitive._call_on_host(*arrays, **equation.params))
    assert_array_equal(on_host(x, w), cd.conv(x, w))


def test_sharded_arrays_work_under_jit_and_shard_map(python):
    program = """
        import jax, numpy as np, convdispatch as cd
        from jax.sharding import AxisType, PartitionSpec as P
        x, w = np.arange(64, dtype="f").reshape(4, 2, 8), np.ones((3, 2, 3), "f")
        y = cd.conv(x, w)
        expected = cd.conv_input_grad(y, w, x.shape), cd.conv_kernel_grad(y, x, w.shape)
        for axis_type in (AxisType.Auto, AxisType.Explicit):
            with jax.set_mesh(jax.make_mesh((2,), ("n",), (axis_type,))):
                sharded = jax.device_put(x, P("n"))
                mapped = jax.shard_map(cd.conv, in_specs=(P("n"), P()), out_specs=P("n"))
                for conv in (cd.conv, jax.jit(cd.conv), mapped, jax.jit(mapped)):
                    result, pull_back = jax.vjp(conv, sharded, jax.numpy.asarray(w))
                    assert np.array_equal(result, y)
                    assert all(map(np.array_equal, pull_back(result), expected))
    """
    python(program, JAX_NUM_CPU_DEVICES=2)
