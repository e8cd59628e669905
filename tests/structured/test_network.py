import numpy as np
import pytest

from convdispatch.structured._network import Network, Weights


@pytest.mark.parametrize(
    ("network", "size"),
    [
        (Network(steps=3, dilation=2, pool_size=1, label_stride=1), (6, 7)),
        (Network(steps=3, dilation=1, pool_size=3, label_stride=1), (6, 7)),
        (Network(steps=2, dilation=1, pool_size=3, label_stride=2), (6, 7)),
        (Network(steps=1, dilation=1, pool_size=2, label_stride=3), (11,)),
        (Network(steps=2, dilation=1, pool_size=2, label_stride=1), (3, 4, 5)),
    ],
)
def test_gradients_match_finite_differences(network, size):
    rng, kernel = np.random.default_rng(0), (3,) * len(size)
    shapes = (4, 2, *kernel), (3, 4, *kernel), (4, 3, *kernel), (4,), (3,)
    weights = Weights(*(0.2 * rng.standard_normal(shape) for shape in shapes))
    images = rng.standard_normal((2, 2, *size))
    # Label 3 is no class, so those pixels are unlabelled.
    targets = np.moveaxis(np.eye(4, 3)[rng.integers(4, size=(2, *size))], -1, 1)

    gradients = network.compute_loss_and_gradients(weights, images, targets)[1]
    for name, array in weights._asdict().items():
        nudge = 1e-7 * rng.standard_normal(array.shape)
        above, below = (
            network.compute_loss_and_gradients(weights._replace(**{name: moved}), images, targets)[
                0
            ]
            for moved in (array + nudge, array - nudge)
        )
        predicted = np.vdot(getattr(gradients, name), nudge)
        assert (above - below) / 2 == pytest.approx(predicted, rel=1e-5, abs=1e-15), name
