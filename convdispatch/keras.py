"""The locally connected layers that Keras 3 dropped, for its JAX and PyTorch backends.

They take Keras 2's arguments, and have its weight shapes for `implementation=1`.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, ClassVar

import keras
from keras import activations, constraints, initializers, ops, regularizers

import convdispatch as cd

from ._frontend.options import Ints, as_choice, as_int, expand_per_axis, freeze_ints

__all__ = ["LocallyConnected1D", "LocallyConnected2D"]

_BACKENDS = ("jax", "torch", "numpy")

#: The arguments that Keras serialises, with the module that does so.
_OBJECT_ARGUMENTS = {
    "activation": activations,
    "kernel_initializer": initializers,
    "bias_initializer": initializers,
    "kernel_regularizer": regularizers,
    "bias_regularizer": regularizers,
    "activity_regularizer": regularizers,
    "kernel_constraint": constraints,
    "bias_constraint": constraints,
}
_PLAIN_ARGUMENTS = ("filters", "kernel_size", "strides", "padding", "data_format", "use_bias")


class _LocallyConnected(keras.layers.Layer):  # type: ignore[misc]
    """A convolution with another kernel and bias at each output position.

    The arguments are those of `keras.layers.Conv2D`. `implementation` must be 1.

    Attributes:
        kernel: `(positions, window elements, filters)`. A window is flattened in the axis order
            of `data_format`.
        bias: `(*output_size, filters)`, or None.
    """

    rank: ClassVar[int]

    def __init__(
        self,
        filters: int,
        kernel_size: Ints,
        strides: Ints = 1,
        padding: str = "valid",
        data_format: str | None = None,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        implementation: int = 1,
        **kwargs: Any,
    ) -> None:
        if (backend := keras.config.backend()) not in _BACKENDS:
            raise NotImplementedError(
                f"Keras's backend is {backend!r}, but this layer needs one of {_BACKENDS}; set "
                "KERAS_BACKEND before importing keras"
            )
        if implementation != 1:
            raise ValueError(
                f"implementation is {implementation!r}, but must be 1; Keras 2's implementations 2 "
                "and 3 store their kernels in other shapes"
            )
        if as_int("filters", filters) < 1:
            raise ValueError(f"filters is {filters}, but must be at least 1")
        super().__init__(activity_regularizer=regularizers.get(activity_regularizer), **kwargs)
        self.filters = int(filters)
        self.kernel_size, self.strides = (
            expand_per_axis(name, freeze_ints(name, value), self.rank)
            for name, value in (("kernel_size", kernel_size), ("strides", strides))
        )
        self.padding = as_choice("padding", padding, ("valid", "same"))
        self.data_format = as_choice(
            "data_format",
            data_format or keras.config.image_data_format(),
            ("channels_last", "channels_first"),
        )
        self.activation = activations.get(activation)
        self.use_bias = use_bias
        self.kernel_initializer = initializers.get(kernel_initializer)
        self.bias_initializer = initializers.get(bias_initializer)
        self.kernel_regularizer = regularizers.get(kernel_regularizer)
        self.bias_regularizer = regularizers.get(bias_regularizer)
        self.kernel_constraint = constraints.get(kernel_constraint)
        self.bias_constraint = constraints.get(bias_constraint)
        self.input_spec = keras.InputSpec(ndim=self.rank + 2)

    @property
    def _channels_last(self) -> bool:
        return self.data_format == "channels_last"

    def _get_output_size(self, input_shape: Sequence[Any]) -> tuple[int, ...]:
        if None in input_shape[1:]:
            raise ValueError(
                f"{self.name} got the input shape {tuple(input_shape)}, but needs every axis after "
                "the batch to be known, since each position has its own kernel"
            )
        size = input_shape[1:-1] if self._channels_last else input_shape[2:]
        return cd.output_size(size, self.kernel_size, stride=self.strides, padding=self.padding)

    def build(self, input_shape: Sequence[Any]) -> None:
        self.output_size = self._get_output_size(input_shape)
        channels = input_shape[-1 if self._channels_last else 1]
        self.kernel = self.add_weight(
            name="kernel",
            shape=(prod(self.output_size), prod(self.kernel_size) * channels, self.filters),
            initializer=self.kernel_initializer,
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
        )
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight(
                name="bias",
                shape=(*self.output_size, self.filters),
                initializer=self.bias_initializer,
                regularizer=self.bias_regularizer,
                constraint=self.bias_constraint,
            )
        self.input_spec = keras.InputSpec(shape=(None, *input_shape[1:]))

    def compute_output_shape(self, input_shape: Sequence[Any]) -> tuple[int, ...]:
        size = self._get_output_size(input_shape)
        sample = (*size, self.filters) if self._channels_last else (self.filters, *size)
        return (input_shape[0], *sample)

    def call(self, inputs: Any) -> Any:
        window = (*self.kernel_size, -1) if self._channels_last else (-1, *self.kernel_size)
        w = ops.moveaxis(
            ops.reshape(self.kernel, (*self.output_size, *window, self.filters)), -1, 0
        )
        y = cd.conv(
            ops.cast(inputs, self.compute_dtype),
            ops.moveaxis(w, -1, 1 + self.rank) if self._channels_last else w,
            sharing="local",
            stride=self.strides,
            padding=self.padding,
            channels_last=self._channels_last,
        )
        if self.bias is not None:
            # With channels first, Keras 2 reshapes the bias too, and does not transpose it.
            y = ops.add(y, ops.reshape(self.bias, y.shape[1:]))
        return self.activation(y)

    def get_config(self) -> dict[str, Any]:
        config = {name: getattr(self, name) for name in _PLAIN_ARGUMENTS}
        for name, module in _OBJECT_ARGUMENTS.items():
            config[name] = module.serialize(getattr(self, name))
        return {**super().get_config(), **config}


@keras.saving.register_keras_serializable(package="convdispatch")
class LocallyConnected1D(_LocallyConnected):
    """A locally connected layer for `(N, L, C)` signals, or `(N, C, L)` with channels first."""

    rank = 1


@keras.saving.register_keras_serializable(package="convdispatch")
class LocallyConnected2D(_LocallyConnected):
    """A locally connected layer for `(N, H, W, C)` images, or `(N, C, H, W)`."""

    rank = 2
