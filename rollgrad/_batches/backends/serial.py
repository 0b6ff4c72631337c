"""Gymnasium environments stepped one after another in this process."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rollgrad._batches import old_api
from rollgrad._batches.backends import protocol, raw_rewards
from rollgrad._batches.backends.protocol import Infos, Layout, Outcome, Result
from rollgrad._spaces import spaces
from rollgrad._support import trees
from rollgrad._support.trees import Tree

_SMALL_BYTES = 4096
_DICTS = {dict}


class SerialGroup(protocol.LocalBackend):
    """A group with one slot for each environment."""

    def __init__(self, envs: Sequence[Any], first_slot: int = 0) -> None:
        self.envs = envs
        self.layout = _check_layout(envs, first_slot)
        self._resets = [old_api.Reset(env) for env in self.envs]
        self._unscaled = list(map(raw_rewards.inside_normalizer, envs))
        self._has_normalizers = any(each is not None for each in self._unscaled)
        self._write = spaces.make_writer(self.layout.observation_space, "The observation")
        self._example = spaces.zeros(self.layout.observation_space, 0)
        row = trees.zeros_like_rows(self._example, 1)
        is_plain = type(row) is np.ndarray and 0 < row.nbytes <= _SMALL_BYTES
        self._plain_form: Any = (row.shape[1:], row.dtype) if is_plain else None

    def reset(
        self, slots: np.ndarray, seeds: Sequence[int | None], options: dict[str, Any] | None
    ) -> tuple[Tree, Infos]:
        observations = trees.zeros_like_rows(self._example, len(slots))
        infos = []
        for row, (slot, seed) in enumerate(zip(slots.tolist(), seeds, strict=True)):
            try:
                observation, info = self._resets[slot](seed, options)
            except Exception as error:
                _blame(error, self.layout.first_slot + slot, "reset")
                raise
            self._write_row(observations, row, observation, slot)
            infos.append(info)
        return observations, infos

    def step(self, slots: np.ndarray, actions: Tree) -> Outcome:
        # Each observation is copied at once: the next environment may write into the same buffer.
        # A plain array is taken as bytes, which costs less than `write`.
        shape, dtype = self._plain_form or ((), None)
        is_plain = dtype is not None
        observations = trees.zeros_like_rows(self._example, len(slots)) if not is_plain else None
        envs, pieces = self.envs, []
        meters = raw_rewards.start_meters(self._unscaled, slots) if self._has_normalizers else None
        results: list[Any] = []
        for slot, action in zip(slots.tolist(), trees.rows(actions), strict=False):
            try:
                result = envs[slot].step(action)
                if len(result) != 5:
                    result = old_api.split_done(result)
            except Exception as error:
                _blame(error, self.layout.first_slot + slot, "step")
                raise
            value = result[0]
            if type(value) is np.ndarray and value.dtype is dtype and value.shape == shape:
                pieces.append(value.tobytes())
            elif is_plain:
                row = trees.zeros_like_rows(self._example, 1)
                self._write_row(row, 0, value, slot)
                pieces.append(row.tobytes())
            else:
                self._write_row(observations, len(results), value, slot)
            results.append(result)
        if is_plain:
            observations = np.ndarray((len(pieces), *shape), dtype, bytearray().join(pieces))
        rewards: Any
        terminated: Any
        truncated: Any
        _, rewards, terminated, truncated, infos = zip(*results, strict=False)
        if set(map(type, infos)) != _DICTS:
            infos = tuple(map(old_api.as_info, infos))
        rewards = self._column(slots, rewards, np.float64, "reward")
        try:
            is_quiet = not (any(terminated) or any(truncated))  # As on most ticks.
        except ValueError:
            is_quiet = False
        if is_quiet:
            terminated, truncated = np.zeros(len(results), bool), np.zeros(len(results), bool)
        else:
            terminated = self._column(slots, terminated, np.bool_, "terminated flag")
            truncated = self._column(slots, truncated, np.bool_, "truncated flag")
        raw = rewards if meters is None else raw_rewards.read_meters(meters, rewards)
        return Outcome(observations, rewards, raw, terminated, truncated, infos)

    def apply(self, slots: Sequence[int], function: Callable[[Any], Result]) -> list[Result]:
        return [function(self.envs[slot]) for slot in slots]

    def close(self) -> None:
        close_all(self.envs)

    def _write_row(self, observations: Tree, row: int, value: Any, slot: int) -> None:
        try:
            self._write(observations, row, value)
        except ValueError as error:
            raise self._bad_value(slot, error) from None

    def _column(self, slots: np.ndarray, values: Sequence[Any], dtype: Any, name: str) -> Any:
        try:
            column = np.array(values, dtype)
            if column.ndim == 1:
                return column
        except (TypeError, ValueError):
            pass
        # Rewards of shape (1,) are common, and leave no doubt about what is meant.
        column = np.empty(len(values), dtype)
        for row, value in enumerate(values):
            try:
                column[row] = np.asarray(value).item()
            except (TypeError, ValueError):
                problem = f"The {name} must be one number, got {value!r}."
                raise self._bad_value(slots[row], problem) from None
        return column

    def _bad_value(self, slot: int, problem: object) -> ValueError:
        return ValueError(f"Environment {self.layout.first_slot + slot}: {problem}")


@contextlib.contextmanager
def blaming(index: int, doing: str) -> Iterator[None]:
    """Notes on an environment's own exception which environment raised it."""
    try:
        yield
    except Exception as error:
        _blame(error, index, doing)
        raise


def _blame(error: Exception, index: int, doing: str) -> None:
    error.add_note(f"Raised by environment {index} in {doing}.")


def is_factory(env: Any) -> bool:
    return isinstance(env, type) or (callable(env) and not hasattr(env, "step"))


def build_all(sources: Sequence[Any], first_index: int) -> list[Any]:
    """Calls the factories among `sources`, and checks that no environment stands twice."""
    envs: list[Any] = []
    try:
        for index, source in enumerate(sources, first_index):
            with blaming(index, "its constructor"):
                env = source() if is_factory(source) else source
            if not (hasattr(env, "reset") and hasattr(env, "step")):
                raise TypeError(
                    f"envs[{index}] gives {env!r}, which has no reset and step. Give environments "
                    'or factories; for an id, call make_batch_env("CartPole-v1", n_envs).'
                )
            envs.append(env)
        _check_distinct(envs, first_index)
    except BaseException:
        close_built(envs, sources)
        raise
    return envs


def close_built(envs: Sequence[Any], sources: Sequence[Any]) -> None:
    """Closes the environments that factories made; those that the caller gave stay open."""
    close_all([env for env, source in zip(envs, sources, strict=False) if env is not source])


def close_all(envs: Sequence[Any]) -> None:
    # The stack goes on to the others when one close() raises.
    with contextlib.ExitStack() as stack:
        for env in envs:
            if hasattr(env, "close"):
                stack.callback(env.close)


def _check_distinct(envs: Sequence[Any], first_index: int) -> None:
    seen: dict[int, int] = {}
    for index, env in enumerate(envs, first_index):
        earlier = seen.setdefault(id(getattr(env, "unwrapped", env)), index)
        if earlier != index:
            raise ValueError(
                f"envs[{earlier}] and envs[{index}] are the same object, or wrap it, so their "
                "episodes would mix. Make one environment for each slot: "
                '[gym.make("CartPole-v1") for _ in range(3)].'
            )


def _check_layout(envs: Sequence[Any], first_slot: int) -> Layout:
    spaces_by_slot = {
        slot: (
            old_api.to_gymnasium_space(getattr(env, "observation_space", None)),
            old_api.to_gymnasium_space(getattr(env, "action_space", None)),
        )
        for slot, env in enumerate(envs, first_slot)
    }
    observation_space, action_space = spaces_by_slot[first_slot]
    spaces.check_supported(observation_space, "The observation space")
    spaces.check_supported(action_space, "The action space")
    protocol.check_same_spaces(spaces_by_slot)
    return Layout(len(envs), observation_space, action_space, first_slot)
