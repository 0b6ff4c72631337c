"""A game of two players in tables, whose expected returns follow by dynamic programming."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf

from rollgrad import batch_env, policies
from rollgrad._agents.by_hand import EnvInterface
from rollgrad._support import checks
from rollgrad._tracing.view import PolicyView
from rollgrad.env_spec import EnvSpec
from rollgrad.gradient_checks._tasks import worlds
from rollgrad.gradient_checks._tasks.task import Task, read_array, with_weights
from rollgrad.policies import PolicyLike
from rollgrad.trajectory_collector import Collector, Trajectories


class TabularGame:
    """Two players, `"first"` and `"second"`, who both see the state.

    Args:
        transitions: `[S, A, B, S]`: the next state's probabilities after the two players' actions.
        rewards: `[2, S, A, B]`: each player's.
        horizon: The number of moves in a game.
        start: `[S]` probabilities; state 0 by default.
        movers: `[S]`, for a game that takes turns: 0 or 1, who moves in each state. The other
            player's action then counts as 0.
    """

    possible_agents = roles = ("first", "second")

    def __init__(
        self, transitions: Any, rewards: Any, horizon: int, *, start: Any = None, movers: Any = None
    ) -> None:
        if np.ndim(transitions) != 4:
            raise ValueError(f"transitions has shape {np.shape(transitions)}, not [S, A, B, S].")
        n_states, *n_actions, _ = np.shape(transitions)
        self.transitions = read_array("transitions", transitions, (n_states, *n_actions, n_states))
        self.rewards = read_array("rewards", rewards, (2, n_states, *n_actions))
        self.start = read_array(
            "start", np.eye(n_states)[0] if start is None else start, (n_states,)
        )
        for name, table in (("transitions", self.transitions), ("start", self.start)):
            if (table < 0).any() or not np.allclose(table.sum(axis=-1), 1):
                raise ValueError(f"{name} must hold probabilities that sum to 1 in the last axis.")
        self.movers = None if movers is None else read_array("movers", movers, (n_states,))
        if self.movers is not None and not np.isin(self.movers, (0, 1)).all():
            raise ValueError(f"Each of movers must be 0 or 1, got {movers}.")
        self.horizon = checks.check_count("horizon", horizon)
        self.observation_space: gym.Space[Any] = gym.spaces.Discrete(n_states)
        self.action_spaces: Any = tuple(map(gym.spaces.Discrete, n_actions))

    def make_env(self) -> Any:
        """Returns one world, with PettingZoo's parallel or turn-based interface."""
        return (worlds.SimultaneousWorld if self.movers is None else worlds.TurnBasedWorld)(self)

    def make_batch_env(self, n_envs: int, **options: Any) -> batch_env.BatchEnv:
        """Returns a batch of so many worlds. The options are those of `make_batch_env`."""
        return batch_env.make_batch_env(self.make_env, n_envs, **options)

    def make_policies(self) -> dict[str, Any]:
        """Returns a new table of logits for each role, with fixed values."""
        generator, n_states = np.random.default_rng(0), len(self.start)
        return {
            role: with_weights(
                policies.CategoricalPolicy(int(space.n)),
                generator.normal(0, 0.5, (n_states, space.n)),
                np.zeros(space.n),
            )
            for role, space in zip(self.roles, self.action_spaces, strict=True)
        }

    def differentiable_returns(self, team: Mapping[str, PolicyLike]) -> dict[str, tf.Tensor]:
        """Returns each role's expected sum of rewards, on any tape that is open."""
        first, second = (self._probabilities(player, team) for player in (0, 1))
        joint = first[:, :, None] * second[:, None, :]
        paid = tf.reduce_sum(joint * self.rewards, axis=(2, 3))
        following = tf.reduce_sum(joint[..., None] * self.transitions, axis=(1, 2))
        visits = shares = tf.constant(self.start[None])
        for _ in range(self.horizon - 1):
            shares = shares @ following
            visits += shares
        return dict(zip(self.roles, tf.unstack(tf.reduce_sum(visits * paid, 1)), strict=True))

    def task_of(self, role: str, team: Mapping[str, PolicyLike] | None = None) -> Task:
        """Returns the game as one role has it, for `check_estimator`, against the other's policy.

        Args:
            role: Whose return and gradient count.
            team: Both policies; `make_policies()` by default.
        """
        checks.check_choice("role", role, self.roles)
        return _OfRole(self, role, self.make_policies() if team is None else team)

    def first_state(self, generator: np.random.Generator) -> tuple[int, int]:
        """Returns a state's number, with the count of moves."""
        return _draw(self.start, generator), 0

    def mover(self, state: tuple[int, int]) -> int:
        assert self.movers is not None
        return int(self.movers[state[0]])

    def seen(self, state: tuple[int, int], player: int) -> int:
        return state[0]

    def move(self, state: Any, actions: list[int], generator: Any) -> tuple[Any, np.ndarray, bool]:
        place, n_moves = (state[0], *actions), state[1] + 1
        after = _draw(self.transitions[place], generator), n_moves
        return after, self.rewards[:, *place], n_moves == self.horizon

    def _probabilities(self, player: int, team: Mapping[str, PolicyLike]) -> tf.Tensor:
        space, states = self.action_spaces[player], np.arange(len(self.start))
        found = probabilities(team[self.roles[player]], self.observation_space, space, states)
        if self.movers is None:
            return found
        return tf.where((self.movers == player)[:, None], found, np.eye(space.n)[:1])


def probabilities(policy: PolicyLike, observed: Any, acted: Any, observations: Any) -> tf.Tensor:
    """Returns the float64 probability of each choice for each observation."""
    spec = EnvSpec(EnvInterface(observed, acted))
    view = PolicyView.through(policy, spec)
    if not view.capabilities.has_dist or view.capabilities.is_recurrent:
        raise ValueError("An exact value needs a policy with get_dist(features) and no memory.")
    view.prepare(spec)
    dist = view.step(view.features(spec, observations), None, ())[0]
    each = [tf.reshape(dist.prob(tf.constant(x, dist.dtype)), [-1]) for x in range(acted.n)]
    return tf.cast(tf.stack(each, axis=1), tf.float64)


class _OfRole(Task):
    def __init__(self, game: TabularGame, role: str, team: Mapping[str, PolicyLike]) -> None:
        self._game, self._role, self._team, self.horizon = game, role, dict(team), game.horizon
        self.observation_space = game.observation_space
        self.action_space = game.action_spaces[game.roles.index(role)]

    def make_policy(self) -> Any:
        return self._team[self._role]

    def make_batch_env(self, n_envs: int, *, backend: str = "serial") -> batch_env.BatchEnv:
        return self._game.make_batch_env(n_envs, backend=backend)

    def collect(
        self, env: Any, policy: Any, n_episodes: int, seed: int, actor: str
    ) -> Trajectories:
        collector = Collector(env, self._team | {self._role: policy}, actor=actor)
        return collector.episodes(n_episodes, seed=seed)[self._role]

    def differentiable_return(self, policy: PolicyLike, discount: float) -> tf.Tensor:
        if discount != 1:
            raise ValueError("A game's exact return is undiscounted. Leave discount out.")
        return self._game.differentiable_returns(self._team | {self._role: policy})[self._role]


def _draw(chances: np.ndarray, generator: np.random.Generator) -> int:
    return min(int(chances.cumsum().searchsorted(generator.random(), "right")), len(chances) - 1)
