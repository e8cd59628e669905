"""A kernel's fingerprint follows everything that its object code depends on, and nothing else."""

import pytest

SOURCE = """
from convdispatch_numba.kernels.jit import Kernel, inlined
from convdispatch_numba.kernels.simd import Values, broadcast as read, store

OFFSET, UNUSED = 1, 1

@inlined
def add_offset(vector):
    return vector + OFFSET

def make_kernel(factor):
    def kernel(values: Values) -> None:
        store(values, add_offset(read(values)) * factor)
    return Kernel(kernel)

function = make_kernel(2).specialize("float32", ("float32",))
"""


def compute_fingerprint(source):
    exec(source, namespace := {"__name__": "kernels"})
    return namespace["function"].source.compute_fingerprint()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("* factor", "- factor"),
        ("vector + OFFSET", "vector - OFFSET"),
        ("= 1, 1", "= 2, 1"),
        ("make_kernel(2)", "make_kernel(2.5)"),
        ("broadcast as", "load as"),
        ('("float32",)', '("uint8",)'),
        ('specialize("float32"', 'specialize("float64"'),
    ],
)
def test_a_change_to_any_dependency_changes_the_fingerprint(old, new):
    assert compute_fingerprint(SOURCE.replace(old, new)) != compute_fingerprint(SOURCE)


@pytest.mark.parametrize(("old", "new"), [("= 1, 1", "= 1, 2"), ("@inlined", "# Moved.\n@inlined")])
def test_an_unrelated_change_keeps_the_fingerprint(old, new):
    assert old in SOURCE
    assert compute_fingerprint(SOURCE.replace(old, new)) == compute_fingerprint(SOURCE)


def test_the_fingerprint_depends_on_the_vector_width_and_not_on_the_process(python):
    program = f"{SOURCE}\nprint(function.source.compute_fingerprint())"
    first, second, wider = (
        python(program, CONVDISPATCH_VECTOR_BITS=bits, PYTHONHASHSEED=seed)
        for bits, seed in ((128, 1), (128, 2), (256, 1))
    )
    assert first == second != wider
