"""Labelling every pixel: a recurrent convolutional network, and a CRF to refine its output.

Both follow section 9.6 of Goodfellow, Bengio and Courville's *Deep Learning*. They are built on
the public operations alone, so they run on any backend.
"""

from ._crf import crf_refine
from ._inputs import NotFittedError
from ._labeler import RecurrentLabeler

__all__ = ["NotFittedError", "RecurrentLabeler", "crf_refine"]
