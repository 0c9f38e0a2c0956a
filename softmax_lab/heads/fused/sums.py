"""The sums over the vocabulary from which every exact loss and statistic follows.

Each sum is relative to the largest logit so far, m, as in `online_softmax`. Sums over separate
words can therefore be merged, whether they come from single logits, from chunks or from devices.

The target's term is kept apart from the other words'. Then 1 − p(target) is never found by
subtraction, and a confident token's loss and gradient keep all their digits.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float

from softmax_lab import online_softmax
from softmax_lab.heads.kernels import tiling

PerToken = Float[Array, " tokens"]
PerLogit = Float[Array, "words tokens"]
NO_WORD = 2**31 - 1


class ExtraSums(NamedTuple):
    """Which sums to take, beyond those of the cross-entropy."""

    entropy_and_argmax: bool = False
    mean_log_prob: bool = False
    kl: bool = False
    reverse: bool = False
    """Whether the divergence is KL(student ‖ teacher), rather than KL(teacher ‖ student)."""


class Logits(NamedTuple):
    """The logits z of some words, and a teacher's logits t. They are −∞ where a word is left out.

    Attributes:
        first: The first word's id.
        is_target: Marks each token's target.
        listed: The logits of each token's further words, or 0 where they are not among these.
        possible: The words that the mean log-probability is over, if that is wanted.
        target: The same as `listed`, for the target. Only `summed` needs it.
    """

    student: PerLogit
    teacher: PerLogit | None
    first: int | Array
    is_target: Bool[Array, "words tokens"]
    listed: Float[Array, "tokens k"] | None = None
    possible: Bool[Array, " words"] | None = None
    target: PerToken | None = None


class Sums(NamedTuple):
    """For each token, sums over some words w. What is not wanted is None."""

    peak: Array
    """m = max z_w."""
    others: Array
    """Σ exp(z_w − m) over the words other than the target."""
    target: Any = None
    """z_y, or 0 if the target is not among the words."""
    listed: Any = None
    """The same for each of the token's further words."""
    argmax: Any = None
    total: Any = None
    """Σ exp(z_w − m), where the sums that it weights need it."""
    weighted_logits: Any = None
    """Σ exp(z_w − m) · (z_w − m)."""
    possible: Any = None
    """The number of words that are not banned."""
    logits: Any = None
    """Σ (z_w − m) over those."""
    teacher_peak: Any = None
    """n = max t_w."""
    teacher_total: Any = None
    """Σ exp(t_w − n)."""
    gaps: Any = None
    """Σ exp(t_w − n) · ((t_w − n) − (z_w − m)), for KL(teacher ‖ student)."""
    reverse_gaps: Any = None
    """Σ exp(z_w − m) · ((z_w − m) − (t_w − n)), for KL(student ‖ teacher)."""
    mixture: Any = None
    """A `mixture.Divergences`, which takes a second pass."""

    @property
    def additive(self) -> dict[str, Array]:
        """The fields that add up over sets of words, once they are relative to the same peaks."""
        rest = ("peak", "teacher_peak", "argmax", "mixture")
        return {k: v for k, v in self._asdict().items() if v is not None and k not in rest}

    def raised(self, peak: Array, teacher_peak: Array | None) -> "Sums":
        """The same sums, relative to these peaks wherever they are higher."""
        peak, decay = online_softmax.raised(self.peak, peak)
        drop = self.peak - peak
        new = {"peak": peak, "others": decay * self.others}
        if self.total is not None:
            new["total"] = decay * self.total
        if self.weighted_logits is not None:
            new["weighted_logits"] = decay * self.weighted_logits + new["total"] * drop
        if self.possible is not None:
            new["logits"] = self.logits + self.possible * drop
        if teacher_peak is not None:
            teacher_peak, teacher_decay = online_softmax.raised(self.teacher_peak, teacher_peak)
            gap = (self.teacher_peak - teacher_peak) - drop
            new["teacher_peak"] = teacher_peak
            new["teacher_total"] = teacher_decay * self.teacher_total
            if self.gaps is not None:
                new["gaps"] = teacher_decay * self.gaps + new["teacher_total"] * gap
            if self.reverse_gaps is not None:
                new["reverse_gaps"] = decay * self.reverse_gaps - new["total"] * gap
        return self._replace(**new)

    def merged(self, other: "Sums") -> "Sums":
        """The sums over the words of both."""
        ours = self.raised(other.peak, other.teacher_peak)
        theirs = other.raised(self.peak, self.teacher_peak)
        sums = ours._replace(**jax.tree.map(lax.add, ours.additive, theirs.additive))
        if self.argmax is None:
            return sums
        first, second = (jnp.where(x.peak == sums.peak, x.argmax, NO_WORD) for x in (self, other))
        return sums._replace(argmax=jnp.minimum(first, second))

    def across_devices(self, axes: tuple[str, ...]) -> "Sums":
        """The sums over the words of all devices along these mesh axes."""
        peak, teacher_peak = lax.pmax(lax.stop_gradient((self.peak, self.teacher_peak)), axes)
        sums = lax.psum(self.raised(peak, teacher_peak).additive, axes)
        if self.argmax is not None:
            sums["argmax"] = lax.pmin(jnp.where(self.peak == peak, self.argmax, NO_WORD), axes)
        return Sums(peak, teacher_peak=teacher_peak, **sums)

    def of_no_words(self) -> "Sums":
        """Sums with the same fields and shapes, which change nothing when they are merged."""
        peaks = {"peak": self.peak, "teacher_peak": self.teacher_peak}
        argmax = None if self.argmax is None else jnp.full_like(self.argmax, NO_WORD)
        zeros = jax.tree.map(jnp.zeros_like, self)
        return zeros._replace(argmax=argmax, **jax.tree.map(online_softmax.lowest, peaks))


def terms(
    logits: Logits,
    peak: Array,
    teacher_peak: Array | None,
    wanted: ExtraSums,
    exp: Callable[[Array], Array] = jnp.exp,
) -> dict[str, PerLogit]:
    """What each logit adds to the sums that run over many words, relative to the given peaks."""
    z = logits.student - peak
    found = {"others": jnp.where(logits.is_target, 0, exp(z))}
    if wanted.entropy_and_argmax or wanted.reverse:
        found["total"] = exp(z)
    if wanted.entropy_and_argmax:
        found["weighted_logits"] = weighted(exp(z), z)
    if logits.possible is not None:
        found["logits"] = jnp.where(logits.possible[:, None], z, 0)
        found["possible"] = jnp.zeros_like(z) + logits.possible[:, None]
    if logits.teacher is not None and teacher_peak is not None:
        t = logits.teacher - teacher_peak
        found["teacher_total"] = exp(t)
        if wanted.reverse:
            found["reverse_gaps"] = weighted(exp(z), z - t)
        elif wanted.kl:
            found["gaps"] = weighted(exp(t), t - z)
    return found


def weighted(weights: Array, values: Array) -> Array:
    """`weights · values`, which is 0 where the weight is, even if the value is infinite."""
    return weights * jnp.where(weights > 0, values, 0)


def relative_to(peaks: Sums, logits: Logits, wanted: ExtraSums) -> Sums:
    """The sums of these logits relative to known peaks. This is the form that is differentiated."""
    found = terms(logits, peaks.peak, peaks.teacher_peak, wanted)
    # The gradient of a sum fuses with those of the other terms, but that of a gather would not.
    found["target"] = jnp.where(logits.is_target, logits.student, 0)
    sums = {name: term.sum(axis=0) for name, term in found.items()}
    return peaks._replace(listed=logits.listed, **sums)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def summed(logits: Logits, wanted: ExtraSums) -> Sums:
    """The sums of these logits."""

    def on_platform(platform: tiling.Platform) -> Sums:
        return (_in_one_pass if platform.static_loops else _in_two_passes)(logits, wanted)

    sums = tiling.by_platform(on_platform)
    return sums._replace(target=logits.target, listed=logits.listed)


@summed.defjvp
def _summed_jvp(wanted: ExtraSums, primals: Any, tangents: Any) -> tuple[Sums, Sums]:
    sums = checkpoint_name(summed(*primals, wanted), "sums")
    _, change = jax.jvp(lambda logits: relative_to(sums, logits, wanted), primals, tangents)
    return sums, change._replace(**jax.tree.map(unfused, change.additive, sums.additive))


def unfused(values: Array, like: Array) -> Array:
    """`values`, divided by 1 in a way that XLA cannot see.

    On a CPU it fuses each token's cheap arithmetic into the loop over that token's logits, which
    repeats it for each. A division stops that, where `lax.optimization_barrier` does not.
    """
    return values / jnp.where(jnp.isnan(like), 2, 1)


def _in_two_passes(logits: Logits, wanted: ExtraSums) -> Sums:
    """The peaks, and then the sums. A CPU vectorises only reductions as plain as these."""
    peak, teacher_peak = jax.tree.map(
        functools.partial(online_softmax.peak_of, axis=0), (logits.student, logits.teacher)
    )
    sums = {k: term.sum(axis=0) for k, term in terms(logits, peak, teacher_peak, wanted).items()}
    if wanted.entropy_and_argmax:
        sums["argmax"] = logits.first + lax.argmax(logits.student, 0, jnp.int32)
    return Sums(peak, teacher_peak=teacher_peak, **sums)


def _in_one_pass(logits: Logits, wanted: ExtraSums) -> Sums:
    """Merges the sums of single words. An accelerator then reads the logits only once."""
    peak, teacher_peak = jax.tree.map(
        lambda z: jnp.maximum(z, jnp.finfo(z.dtype).min), (logits.student, logits.teacher)
    )
    # A word is its own peak, so each of its exponentials is that of 0 or of −∞.
    sums = terms(logits, peak, teacher_peak, wanted, exp=lambda z: (z == 0).astype(z.dtype))
    if wanted.entropy_and_argmax:
        sums["argmax"] = logits.first + lax.broadcasted_iota(jnp.int32, peak.shape, 0)
    words = Sums(peak, teacher_peak=teacher_peak, **sums)
    start = jax.tree.map(lambda x: jnp.zeros((), x.dtype), words).of_no_words()
    return lax.reduce(words, start, Sums.merged, (0,))


class Statistics(NamedTuple):
    """What the sums over all words say of each token. What was not wanted is None."""

    log_prob: Array
    log_z: Array
    peak: Array
    log_total: Array
    """`log p(w) = (z_w − peak) − log_total`, with z centred. The peak has no gradient."""
    listed_log_probs: Any = None
    entropy: Any = None
    argmax: Any = None
    mean_log_prob: Any = None
    kl: Any = None
    mixture: Any = None


def statistics(sums: Sums, live: Bool[Array, " tokens"], shift: Array | float = 0.0) -> Statistics:
    """Finishes the sums of logits that were lowered by `shift`. A token that is not live gets 0."""

    def masked(tree: Any) -> Any:
        return jax.tree.map(lambda values: jnp.where(live, values.T, 0).T, tree)

    sums = masked(sums)
    peak = lax.stop_gradient(sums.peak)
    target = sums.target - peak
    total = sums.others + jnp.exp(target)
    total = jnp.where(total == 0, 1, total)  # It is 0 only if every word is banned.
    log_total, log_prob = jnp.log(total), online_softmax.log_prob(target, sums.others)

    found = {"mixture": sums.mixture}
    if sums.listed is not None:
        found["listed_log_probs"] = (sums.listed - peak[:, None]) - log_total[:, None]
    if sums.weighted_logits is not None:
        found["entropy"] = log_total - sums.weighted_logits / total
    if sums.possible is not None:
        found["mean_log_prob"] = sums.logits / jnp.maximum(sums.possible, 1) - log_total
    if sums.teacher_total is not None:
        teacher_total = jnp.where(live, sums.teacher_total, 1)
        if sums.gaps is not None:
            found["kl"] = sums.gaps / teacher_total + jnp.log(total / teacher_total)
        if sums.reverse_gaps is not None:
            found["kl"] = sums.reverse_gaps / total + jnp.log(teacher_total / total)
    result = masked(Statistics(log_prob, shift + peak + log_total, peak, log_total, **found))
    return result._replace(argmax=None if sums.argmax is None else jnp.where(live, sums.argmax, -1))
