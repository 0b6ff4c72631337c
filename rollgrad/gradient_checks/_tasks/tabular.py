"""Tabular MDPs, solved by dynamic programming."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from rollgrad import policies
from rollgrad._distributions import distributions
from rollgrad._support import checks
from rollgrad.gradient_checks._tasks.task import Task, read_array, with_weights
from rollgrad.policies import PolicyLike

MAX_TRANSITIONS = 10**7


class TabularMDP(Task):
    """An MDP given by its tables. The observation is the state's number.

    Its exact methods take any policy without memory. `expected_return` and `exact_values`
    also take an `[S, A]` table of action probabilities.

    Args:
        transitions: `[S, A, S]`, the probability of each next state; 10 million entries at most.
        rewards: `[S, A]`, or `[S, A, S]` to depend on the next state too.
        horizon: The step at which an episode is truncated.
        start: `[S]`, the probability of each first state; state 0 by default.
        terminal_states: Entering one of these terminates the episode.
    """

    def __init__(
        self,
        transitions: Any,
        rewards: Any,
        horizon: int,
        *,
        start: Any = None,
        terminal_states: Sequence[int] = (),
    ) -> None:
        shape = np.shape(transitions)
        if len(shape) != 3 or shape[0] != shape[2] or not all(shape):
            raise ValueError(f"transitions has shape {shape}, but [S, A, S] is needed.")
        n_states, n_actions = _check_size(*shape[:2])
        self.transitions = _read_probabilities("transitions", transitions, shape)
        rewards = read_array("rewards", rewards, shape[:2], shape)
        self.rewards = np.broadcast_to(np.atleast_3d(rewards), shape)
        self.horizon = checks.check_count("horizon", horizon)
        start = np.arange(n_states) == 0 if start is None else start
        self.start = _read_probabilities("start", start, (n_states,))
        self.is_terminal = _read_terminal_states(terminal_states, self.start)
        self.observation_space = spaces.Discrete(n_states)
        self.action_space = spaces.Discrete(n_actions)
        # Lists: indexing an array would cost more than all the rest of a step.
        self._first, self._next = (
            np.cumsum(table, axis=-1)[..., :-1].tolist() for table in (self.start, self.transitions)
        )
        self._rewards, self._ends = self.rewards.tolist(), self.is_terminal.tolist()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, self._time = bisect.bisect(self._first, self.np_random.random()), 0
        return self._state, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        before, action = self._state, int(action)
        if not 0 <= action < len(self._next[before]):
            raise ValueError(f"The action {action} is outside {self.action_space}.")
        state = self._state = bisect.bisect(self._next[before][action], self.np_random.random())
        self._time += 1
        terminated = self._ends[state]
        truncated = self._time >= self.horizon and not terminated
        return state, self._rewards[before][action][state], terminated, truncated, {}

    def make_policy(self) -> Any:
        n_states, n_actions, _ = self.transitions.shape
        logits = np.random.default_rng(0).normal(0.0, 0.3, (n_states, n_actions))
        return with_weights(policies.CategoricalPolicy(n_actions), logits, np.zeros(n_actions))

    def differentiable_return(self, policy: PolicyLike, discount: float) -> tf.Tensor:
        return tf.reduce_sum(self._values(policy, discount)[0] * self.start)

    def exact_values(self, policy: PolicyLike, discount: float = 1.0) -> np.ndarray:
        """Returns `[horizon + 1, S]`: the expected discounted reward-to-go at each age and state.

        It is 0 at the horizon and in terminal states. A record's final observations have the
        values `values[batch.first_steps + batch.lengths, batch.final_observations]`.
        """
        values = self._values(policy, checks.check_fraction("discount", discount))
        return np.array(values) * ~self.is_terminal

    def _values(self, policy: PolicyLike, discount: float) -> list[tf.Tensor]:
        choices = self._action_probabilities(policy)
        rewards = tf.reduce_sum(choices * (self.transitions * self.rewards).sum(axis=2), axis=1)
        moves = tf.einsum("sa,san->sn", choices, self.transitions * ~self.is_terminal)
        values = [tf.zeros_like(rewards)]
        for _ in range(self.horizon):
            values.append(rewards + discount * tf.linalg.matvec(moves, values[-1]))
        return values[::-1]

    def _action_probabilities(self, policy: PolicyLike) -> tf.Tensor:
        n_states, n_actions, _ = self.transitions.shape
        if isinstance(policy, np.ndarray | list):
            return tf.constant(_read_probabilities("policy", policy, (n_states, n_actions)))
        dist = self._distribution(policy, np.eye(n_states))
        log_probs = [
            distributions.log_prob(dist, tf.fill([n_states], action)) for action in range(n_actions)
        ]
        return tf.exp(tf.cast(tf.stack(log_probs, axis=1), tf.float64))


def delayed_reward_mdp() -> TabularMDP:
    """Returns the default task: a corridor of four cells with a prize at its end.

    Action 0 moves on (9 times in 10) and pays nothing until the last cell is left, which pays 10.
    Action 1 pays 1 at once and stays, but 4 times in 10 falls into a pit. The prize and the pit are
    terminal, and the eighth step truncates. An estimator that credits the wrong steps is drawn to
    action 1.
    """
    prize, pit = 4, 5
    transitions, rewards = np.zeros((2, 6, 2, 6))
    for cell in range(4):
        transitions[cell, 0, [cell + 1, cell]] = 0.9, 0.1
        transitions[cell, 1, [cell, pit]] = 0.6, 0.4
        rewards[cell, 1] = 1.0
    rewards[3, 0, prize] = 10.0
    # Whoever steps on past the end keeps getting paid, so that the mistake shows.
    for end in (prize, pit):
        transitions[end, :, end], rewards[end] = 1.0, 2.0
    return TabularMDP(transitions, rewards, horizon=8, terminal_states=(prize, pit))


def random_mdp(
    n_states: int = 4, n_actions: int = 3, horizon: int = 5, *, seed: int = 0
) -> TabularMDP:
    """Returns an MDP with random tables. Its last state is terminal."""
    _check_size(
        checks.check_count("n_states", n_states, minimum=2),
        checks.check_count("n_actions", n_actions),
    )
    generator = np.random.default_rng(seed)
    return TabularMDP(
        generator.dirichlet(np.full(n_states, 0.5), (n_states, n_actions)),
        generator.normal(size=(n_states, n_actions)),
        horizon,
        start=np.append(generator.dirichlet(np.ones(n_states - 1)), 0.0),
        terminal_states=[n_states - 1],
    )


def _check_size(n_states: int, n_actions: int) -> tuple[int, int]:
    if n_states**2 * n_actions > MAX_TRANSITIONS:
        raise ValueError(
            f"{n_states} states and {n_actions} actions make more than {MAX_TRANSITIONS:,} "
            "transitions, the limit. Use a smaller MDP."
        )
    return n_states, n_actions


def _read_probabilities(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    table = read_array(name, values, shape)
    sums = table.sum(axis=-1, keepdims=True)
    is_bad = (np.abs(sums - 1) > 1e-6) | (table < 0).any(axis=-1, keepdims=True)
    if is_bad.any():
        row = tuple(np.argwhere(is_bad)[0][:-1].tolist())
        raise ValueError(
            f"{name}{list(row) or ''} is {table[row]}, which sums to {table[row].sum():.6g}. "
            "Probabilities must be at least 0 and sum to 1, in a terminal state's rows too."
        )
    return table / sums


def _read_terminal_states(states: Sequence[int], start: np.ndarray) -> np.ndarray:
    is_terminal = np.zeros(len(start), bool)
    for state in states:
        if checks.check_count("Each of terminal_states", state, minimum=0) >= len(start):
            raise ValueError(f"There is no state {state}: they are 0 to {len(start) - 1}.")
        if start[state]:
            raise ValueError(f"State {state} is terminal, so start must give it probability 0.")
        is_terminal[state] = True
    return is_terminal
