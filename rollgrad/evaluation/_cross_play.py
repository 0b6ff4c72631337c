"""Every pairing of some policies for each role, with the return of each role in it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollgrad._reports.reports import Report
from rollgrad._support.seeding import Seed
from rollgrad.batch_env import BatchEnv
from rollgrad.evaluation.evaluate import Evaluation, evaluate_policy

_MOST_PAIRINGS = 10_000


class CrossPlayReport(Report):
    """A row for each pairing. `report["new", "old"]` is a dict with each role's `Evaluation`.

    Attributes:
        roles: In the order in which a pairing names its policies.
        results: For each pairing, that dict.
    """

    def __init__(
        self, roles: Sequence[str], results: Mapping[tuple[Any, ...], dict[str, Evaluation]]
    ) -> None:
        self.roles, self.results = tuple(roles), dict(results)

    def __getitem__(self, names: Any) -> dict[str, Evaluation]:
        return self.results[names if isinstance(names, tuple) else (names,)]

    def _title(self) -> str:
        first = next(iter(next(iter(self.results.values())).values()))
        return f"Cross-play: an agent's mean return, with its {100 * first.confidence:g}% interval"

    def _table(self) -> Sequence[Sequence[str]]:
        rows = [(*map(str, self.roles), *(f"return of {role}" for role in self.roles))]
        for names, by_role in self.results.items():
            found = (by_role[role] for role in self.roles)
            cells = ("{:.4g} ({:.4g} to {:.4g})".format(x.mean, *x.interval) for x in found)
            rows.append((*map(str, names), *cells))
        return rows

    def _notes(self) -> Sequence[str]:
        return ["The intervals count worlds. All pairings have the same seeds."]

    def _draw(self, ax: Any, label: str | None) -> None:
        places = np.arange(len(self.results))
        for index, role in enumerate(self.roles):
            found = [by_role[role] for by_role in self.results.values()]
            reaches = [np.nan_to_num(each.interval[1] - each.mean, posinf=0) for each in found]
            shifted = places + 0.5 * index / len(self.roles)
            name = " ".join(filter(None, (label, str(role)))).replace("$", r"\$")
            ax.errorbar([x.mean for x in found], shifted, xerr=reaches, fmt="o", label=name)
        ax.set_yticks(places, [", ".join(map(str, x)) for x in self.results], parse_math=False)
        ax.set(xlabel="mean return", title="Cross-play")
        ax.legend()


def cross_play(
    env: BatchEnv,
    policies: Mapping[str, Mapping[Any, Any]],
    n_episodes: int = 100,
    *,
    seed: Seed | None = None,
    **options: Any,
) -> CrossPlayReport:
    """Evaluates every pairing: each choice of one policy for each role.

    Args:
        env: A batch of a PettingZoo environment.
        policies: For each role, its policies by name. An agent's name may stand for a role.
        n_episodes: The worlds of each pairing.
        seed: For all pairings alike, so that their differences are not those of the starts.
        **options: For `evaluate_policy`. With its default, `deterministic=True`, a game without
            chance is the same in every world.
    """
    by_role = policies.values() if isinstance(policies, Mapping) else [None]
    if not isinstance(env, BatchEnv) or not all(isinstance(x, Mapping) and x for x in by_role):
        raise TypeError(
            'Call cross_play(env, {role: {"name": policy, ...}, ...}), with a batch and at least '
            "one policy for each role."
        )
    if (count := np.prod([len(each) for each in policies.values()], dtype=float)) > _MOST_PAIRINGS:
        raise ValueError(f"That is {count:,.0f} pairings, and the limit is {_MOST_PAIRINGS:,}.")
    seed, results = env.batch_core.seeds.resolve(seed), {}
    for names in itertools.product(*policies.values()):
        team = {role: policies[role][name] for role, name in zip(policies, names, strict=True)}
        results[names] = evaluate_policy(team, env, n_episodes, seed=seed, **options)
    return CrossPlayReport(list(policies), results)
