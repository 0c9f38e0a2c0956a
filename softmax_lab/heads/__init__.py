"""Output layers over a large vocabulary, all behind the interface of `Head`."""

from softmax_lab.heads.base import Head, static
from softmax_lab.heads.full import linear_cross_entropy
from softmax_lab.heads.registry import make, names, register

__all__ = ["Head", "linear_cross_entropy", "make", "names", "register", "static"]
