"""Kuhn poker (1950), with the exact value and exploitability of any policy."""

import itertools
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from rollgrad import batch_env
from rollgrad.gradient_checks._tasks import tabular_game, worlds

# The actions so far, wherever a player has a choice: 0 passes or folds, and 1 bets or calls.
_HISTORIES: tuple[tuple[int, ...], ...] = ((), (0,), (1,), (0, 1))
_N_CARDS = 3
_DEALS = tuple(itertools.permutations(range(_N_CARDS), 2))


class KuhnPoker:
    """Each of two players antes 1 and gets one of three cards. There is one round, with one bet.

    The agents are `player_0` and `player_1`, of the one role `player`. An observation is
    `3 * history + card`, where the history is 0 at the start, 1 after a pass, 2 after a bet, and 3
    after a pass and a bet. Action 0 passes or folds, and 1 bets or calls.
    """

    possible_agents = ("player_0", "player_1")
    observation_space: gym.Space[Any] = gym.spaces.Discrete(len(_HISTORIES) * _N_CARDS)
    action_spaces: Any = (gym.spaces.Discrete(2),) * 2

    def make_env(self) -> Any:
        """Returns one world, with PettingZoo's turn-based interface."""
        return worlds.TurnBasedWorld(self)

    def make_batch_env(self, n_envs: int, **options: Any) -> batch_env.BatchEnv:
        """Returns a batch of so many worlds. The options are those of `make_batch_env`."""
        return batch_env.make_batch_env(self.make_env, n_envs, **options)

    def value(self, policy: Any) -> float:
        """Returns the first player's expected winnings. In an equilibrium they are -1/18.

        Args:
            policy: One for both players; or a dict with one for the role, or for each agent.
        """
        return _value(self._table(policy))

    def nash_conv(self, policy: Any) -> float:
        """Returns what the two players would gain in all, each by its best response to the other.

        It is 0 in an equilibrium, and 11/12 for uniform play. `policy` is as for `value`.
        """
        table, total = self._table(policy), 0.0
        for player, sign in enumerate((1, -1)):
            values = []
            for choices in itertools.product((0, 1), repeat=2 * _N_CARDS):
                pure = table.copy()
                pure[_turns_of(player)] = np.eye(2)[np.reshape(choices, (2, _N_CARDS))]
                values.append(sign * _value(pure))
            total += max(values)
        return total

    def first_state(self, generator: np.random.Generator) -> tuple[Any, ...]:
        """Returns the two cards, and the actions so far."""
        return _DEALS[generator.integers(len(_DEALS))], ()

    def mover(self, state: Any) -> int:
        return len(state[1]) % 2

    def seen(self, state: Any, player: int) -> int:
        cards, history = state
        return (
            _N_CARDS * (_HISTORIES.index(history) if history in _HISTORIES else 0) + cards[player]
        )

    def move(self, state: Any, actions: list[int], generator: Any) -> tuple[Any, np.ndarray, bool]:
        cards, history = state[0], (*state[1], actions[self.mover(state)])
        is_over = history not in _HISTORIES
        return (
            (cards, history),
            np.array([1.0, -1]) * (is_over and _winnings(cards, history)),
            is_over,
        )

    def _table(self, policy: Any) -> np.ndarray:
        """Returns `[histories, cards, actions]` probabilities, each from the player to move."""
        table = np.zeros((len(_HISTORIES), _N_CARDS, 2))
        for player, agent in enumerate(self.possible_agents):
            own = policy
            if isinstance(policy, Mapping):
                own = policy[agent if agent in policy else "player"]
            spaces = self.observation_space, self.action_spaces[player]
            found = tabular_game.probabilities(own, *spaces, np.arange(table.size // 2))
            table[_turns_of(player)] = np.reshape(found, table.shape)[_turns_of(player)]
        return table


def _turns_of(player: int) -> list[int]:
    return [index for index, history in enumerate(_HISTORIES) if len(history) % 2 == player]


def _winnings(cards: tuple[int, ...], history: tuple[int, ...]) -> int:
    """Returns the first player's, after the last action."""
    if history[-2:] == (1, 0):
        return 1 if len(history) == 2 else -1
    return (1 + history[-1]) * (1 if cards[0] > cards[1] else -1)


def _value(table: np.ndarray) -> float:
    def after(cards: tuple[int, ...], history: tuple[int, ...]) -> float:
        if history not in _HISTORIES:
            return _winnings(cards, history)
        chances = table[_HISTORIES.index(history), cards[len(history) % 2]]
        return sum(chances[action] * after(cards, (*history, action)) for action in (0, 1))

    return float(np.mean([after(cards, ()) for cards in _DEALS]))
