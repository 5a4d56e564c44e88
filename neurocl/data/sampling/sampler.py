"""Which scans make up the global batch of a step, as a pure function of (seed, step)."""

import logging
import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pandas as pd
from pydantic import NonNegativeFloat, PositiveInt

from neurocl.config.section import Section
from neurocl.config.settings import Probability
from neurocl.errors import NeuroclError

log = logging.getLogger(__name__)


class Stream(IntEnum):
    """Keeps the random numbers of different purposes apart. Changing a value changes every run."""

    EPOCH = 1
    SCANS = 2
    VIEW = 3
    CHAIN = 4
    DROPOUT = 5
    VALIDATION = 6
    TASK = 7
    NETWORK = 8
    UNLABELLED = 9


def random_for(seed: int, stream: Stream, *counters: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *counters)))


def shuffled_rows(rows: np.ndarray, batch_size: int, seed: int, step: int) -> np.ndarray:
    """A batch of an epoch that visits each row once; the last batch wraps round to the epoch's first rows."""
    epoch, index = divmod(step, math.ceil(len(rows) / batch_size))
    order = random_for(seed, Stream.EPOCH, epoch).permutation(rows)
    return order.take(range(index * batch_size, (index + 1) * batch_size), mode="wrap")


class SamplerSettings(Section):
    views_per_subject: PositiveInt = 2
    max_real_scans: PositiveInt | None = None
    revisit_probability: Probability = 0.4
    scan_probability: Probability = 1.0
    time_column: str | None = None
    max_time_gap: NonNegativeFloat | None = None
    same_site: bool = False
    scans_as_subjects: bool = False


class View(NamedTuple):
    row: int
    is_repeat: bool


class _Visit(NamedTuple):
    """A subject's `turn`-th appearance in an epoch, with `pool` of its scans in play."""

    subject: int
    turn: int
    pool: int


class SubjectSampler:
    """Batches of distinct subjects, each with `views_per_subject` consecutive slots.

    `scans` is indexed by store row, with the columns subject, session, site and, to cap the gap, `time`.
    """

    def __init__(self, scans: pd.DataFrame, settings: SamplerSettings, batch_size: int, seed: int) -> None:
        self.settings, self.seed = settings, seed
        views = settings.views_per_subject
        self._real = min(settings.max_real_scans or views, views)
        self._rows, self._sessions = scans.index.to_numpy(), scans["session"].to_numpy()
        self._times = scans["time"].to_numpy(float) if settings.max_time_gap is not None else None
        codes = np.arange(len(scans)) if settings.scans_as_subjects else pd.factorize(scans["subject"])[0]
        self._counts = np.bincount(codes)
        self._scans_of = np.split(np.argsort(codes, kind="stable"), np.cumsum(self._counts)[:-1])
        self._per_batch = batch_size // views
        self._check(batch_size)
        self._groups = self._site_groups(scans["site"].to_numpy()) if settings.same_site else [self._everyone()]
        # Revisits are random but an epoch's length must not be, so it is set by their mean.
        trials = np.random.default_rng(0)
        turns = np.mean([self._draw_turns(trials)[0] for _ in range(32)], axis=0)
        self._batches_of = [math.ceil(round(turns[group].sum()) / self._per_batch) for group in self._groups]
        self.steps_per_epoch = sum(self._batches_of)
        self._planned: tuple[int, list[list[_Visit]]] = (-1, [])

    def _everyone(self) -> np.ndarray:
        return np.arange(len(self._counts))

    def _check(self, batch_size: int) -> None:
        views, subjects = self.settings.views_per_subject, len(self._counts)
        if subjects < 2:
            raise NeuroclError(f"Contrastive training needs at least 2 training subjects; the store has {subjects}.")
        nearest = min(max(self._per_batch, 2), subjects) * views
        if self._per_batch < 2:
            problem = "leaves no other subject as a negative"
        elif self._per_batch > subjects:
            problem = f"needs {self._per_batch} distinct subjects and the training split has {subjects}"
        elif batch_size % views:
            problem = f"is not a multiple of sampler.views_per_subject={views}"
        else:
            return
        raise NeuroclError(f"train.batch_size={batch_size} {problem}. The nearest that works is {nearest}.")

    def _site_groups(self, sites: np.ndarray) -> list[np.ndarray]:
        site_of = np.array([sites[scans[0]] for scans in self._scans_of])
        groups = {site: np.flatnonzero(site_of == site) for site in sorted(set(site_of))}
        if list(groups) == [""]:
            raise NeuroclError("sampler.same_site needs a `site` column in the store.")
        small = [site for site, group in groups.items() if len(group) < self._per_batch]
        if len(small) == len(groups):
            fits = max(map(len, groups.values())) * self.settings.views_per_subject
            raise NeuroclError(f"With sampler.same_site no site fills a batch. Use train.batch_size={fits} or less.")
        if small:
            log.warning("These sites cannot fill a batch and share mixed batches: %s.", ", ".join(small))
            groups = {**groups, "\0mixed": np.concatenate([groups[site] for site in small])}
        return [group for site, group in groups.items() if site not in small]

    def _draw_turns(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """How often each subject appears in an epoch, and how many of its scans are in play."""
        pools = 1 + rng.binomial(self._counts - 1, self.settings.scan_probability)
        streaks = rng.geometric(max(1 - self.settings.revisit_probability, 1e-9), len(pools))
        return np.minimum(streaks, -(-pools // self._real)), pools

    def _plan(self, epoch: int) -> list[list[_Visit]]:
        rng = random_for(self.seed, Stream.EPOCH, epoch)
        turns, pools = self._draw_turns(rng)
        batches = []
        for group, count in zip(self._groups, self._batches_of, strict=True):
            order, room = rng.permutation(group), count * self._per_batch - len(group)
            revisits = np.diff(np.minimum(np.cumsum(np.minimum(turns[order], count) - 1), room), prepend=0)
            visits = [
                _Visit(subject, turn, int(pools[subject]))
                for subject, extra in zip(order.tolist(), revisits.tolist(), strict=True)
                for turn in range(1 + extra)
            ]
            # Dealt like cards, a subject's visits land in different batches.
            for batch in (visits[first::count] for first in range(count)):
                if missing := self._per_batch - len(batch):
                    near = group if len(group) >= self._per_batch else self._everyone()
                    others = rng.choice(np.setdiff1d(near, [visit.subject for visit in batch]), missing, replace=False)
                    batch += [_Visit(subject, 0, int(pools[subject])) for subject in others.tolist()]
                batches.append(batch)
        return [batches[index] for index in rng.permutation(len(batches))]

    def _near_in_time(self, scan: int, chosen: list[int]) -> bool:
        if self._times is None:
            return True
        return bool((np.abs(self._times[chosen] - self._times[scan]) <= self.settings.max_time_gap).all())

    def _views(self, epoch: int, visit: _Visit) -> list[View]:
        scans = self._scans_of[visit.subject]
        if len(scans) > 1:
            scans = random_for(self.seed, Stream.SCANS, epoch, visit.subject).permutation(scans)[: visit.pool]
        queue = scans.tolist()
        for _ in range(visit.turn + 1):
            chosen = queue[:1]
            while len(chosen) < self._real:
                candidates = [scan for scan in queue if scan not in chosen and self._near_in_time(scan, chosen)]
                if not candidates:
                    break
                chosen.append(min(candidates, key=lambda scan: self._sessions[scan] in self._sessions[chosen]))
            queue = [scan for scan in queue if scan not in chosen] + chosen
        slots = range(self.settings.views_per_subject)
        return [View(int(self._rows[chosen[slot % len(chosen)]]), slot >= len(chosen)) for slot in slots]

    def views(self, step: int, slots: range) -> list[View]:
        """The given slots of the global batch that follows `step` finished steps."""
        epoch, index = divmod(step, self.steps_per_epoch)
        planned = self._planned
        if planned[0] != epoch:
            planned = self._planned = (epoch, self._plan(epoch))
        each = self.settings.views_per_subject
        places = {slot // each for slot in slots}
        views = {place: self._views(epoch, planned[1][index][place]) for place in places}
        return [views[slot // each][slot % each] for slot in slots]
