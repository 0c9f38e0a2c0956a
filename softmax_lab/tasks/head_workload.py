"""What `bench` asks of a config. A task's settings offer it as the method `head_workload()`."""

from collections.abc import Callable
from typing import NamedTuple

from softmax_lab.data.vocabulary import Vocabulary


class HeadWorkload(NamedTuple):
    """The work that a task gives its head in one step.

    Attributes:
        head: The call string of the config's own head.
        tokens: How many hidden states there are.
        dim: Their width.
        vocabulary: Reads the corpus, for the words that the head predicts.
    """

    head: str
    tokens: int
    dim: int
    vocabulary: Callable[[], Vocabulary]
