"""Output layers over a large vocabulary, all behind the interface of `Head`."""

from softmax_lab.heads.base import Head
from softmax_lab.heads.candidates import candidate_cross_entropy
from softmax_lab.heads.distillation import linear_jsd, linear_kl
from softmax_lab.heads.exact import linear_cross_entropy, token_stats
from softmax_lab.heads.kernels.streaming import WordScorer
from softmax_lab.heads.prediction.shortlisting import Shortlist, shortlist
from softmax_lab.heads.pytree import static
from softmax_lab.heads.registry import make, names, register
from softmax_lab.heads.tokens import Tokens

__all__ = [
    "Head",
    "Shortlist",
    "Tokens",
    "WordScorer",
    "candidate_cross_entropy",
    "linear_cross_entropy",
    "linear_jsd",
    "linear_kl",
    "make",
    "names",
    "register",
    "shortlist",
    "static",
    "token_stats",
]
