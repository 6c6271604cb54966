"""Metrics over a window of time, whichever source they came from."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Target(NamedTuple):
    """One process that serves metrics. Each `Series` names the target that it came from."""

    name: str
    address: str
    # Replicas are compared only within one: Prometheus's namespace and job.
    group: str = ""

    @property
    def host(self) -> str:
        return self.address.rpartition(":")[0] or self.address


@dataclass(frozen=True)
class Series:
    """The values of one metric with one set of labels, as a source collects them in a `Window`."""

    target: Target
    name: str
    # The exporter's own, without those that Prometheus adds.
    labels: dict[str, str]
    # By time in seconds, ascending. The series of one target share their times.
    points: dict[float, float]


@dataclass(frozen=True)
class Window:
    """All the series that a source read over a span of time. `diagnose` takes it as input."""

    series: list[Series]
    # What went wrong with the sources.
    notes: list[str]


class Readings:
    """The series of one replica, GPU or shard, from which `Figures` computes its summary."""

    def __init__(self, series: Iterable[Series]) -> None:
        self._by_name = defaultdict(list)
        for each in series:
            self._by_name[each.name].append(each)
        self.times = sorted({at for each in self for at in each.points})
        self.span_s = self.times[-1] - self.times[0]

    def __iter__(self) -> Iterator[Series]:
        return (each for named in self._by_name.values() for each in named)

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def named(self, name: str, **labels: str) -> list[Series]:
        return [s for s in self._by_name.get(name, ()) if labels.items() <= s.labels.items()]

    def labels(self, label: str) -> list[str]:
        return sorted({value for each in self if (value := each.labels.get(label))})

    def levels(self, name: str, **labels: str) -> list[float]:
        """A gauge at each of `times`, summed over its other labels."""
        series = self.named(name, **labels)
        return [sum(each.points.get(at, 0.0) for each in series) for at in self.times]

    def rises(self, name: str, **labels: str) -> list[float]:
        """A counter's increase up to each of `times`. One that fell has started again from 0."""
        rises = dict.fromkeys(self.times, 0.0)
        for each in self.named(name, **labels):
            for (_, before), (at, after) in pairwise(each.points.items()):
                rises[at] += after - before if after >= before else after
        return list(rises.values())

    def rise(self, name: str, **labels: str) -> float:
        return sum(self.rises(name, **labels))


def grouped(items: Iterable[V], key: Callable[[V], K]) -> dict[K, list[V]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
