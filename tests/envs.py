"""Small environments for the tests. No TensorFlow here: workers import this module."""

import copy
import os
import pathlib
import random
import re
import signal
import subprocess
import sys
import threading
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MIXED_SPACE = spaces.Dict(
    arm=spaces.Box(-1.0, 1.0, (2,)),
    tools=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 4], start=[1, 0])]),
    switches=spaces.MultiBinary(3),
)
SPACES = {
    "box": spaces.Box(-1.0, 1.0, (2,)),
    "matrix": spaces.Box(-1.0, 1.0, (2, 3)),
    "scalar": spaces.Box(-1.0, 1.0, ()),
    "discrete": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([2, 4], start=[1, 0]),
    "multi_binary": spaces.MultiBinary(3),
    "tuple": spaces.Tuple([spaces.Discrete(2), spaces.Box(0.0, 1.0, (1,))]),
    "nested": MIXED_SPACE,
}
TAXI = max(name for name in gym.registry if name.startswith("Taxi-"))
IMAGE_SPACE = spaces.Box(0, 255, (8, 8, 3), np.uint8)


class Counter(gym.Env):
    """Observes its step count, pays `reward`, and says done once, at step `length`."""

    observation_space = spaces.Box(0.0, np.inf, (1,))

    def __init__(self, length=3, reward=1.0, action_space=None, truncates=False):
        self.length, self.reward, self.truncates = length, reward, truncates
        self.action_space = action_space or spaces.Discrete(2)
        self.actions = []
        self.n_resets = self.n_closes = self.time = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.n_resets += 1
        return self.observe(), {"options": options}

    def step(self, action):
        self.actions.append(action)
        self.time += 1
        ends = self.time == self.length
        flags = ends and not self.truncates, ends and self.truncates
        return self.observe(), self.reward, *flags, {"time": self.time}

    def observe(self):
        return np.array([self.time], np.float32)

    def close(self):
        self.n_closes += 1


class Pay(gym.Env):
    """Shows its step number, pays the sum of its action, and offers `mask` if that is given."""

    observation_space = spaces.Box(-1e9, 1e9, (1,))

    def __init__(self, length=1, action_space=None, mask=None):
        self.length, self.action_space = length, action_space or spaces.Box(-100, 100, (1,))
        if mask is not None:
            self.action_masks = lambda: np.array(mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        parts = action.values() if isinstance(action, dict) else action
        reward = float(np.sum(np.hstack([*parts]) if np.iterable(parts) else parts))
        return np.full(1, self.time, np.float32), reward, self.time == self.length, False, {}


class CoinLength(Counter):
    """Lasts one of `lengths`, drawn from its reset seed."""

    def __init__(self, lengths=(1, 10), action_space=None):
        super().__init__(action_space=action_space)
        self.lengths = lengths

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed, options=options)
        self.length = self.np_random.choice(self.lengths)
        return result


class AnySpaces(gym.Env):
    """Random observations for 1 to 6 steps, and a reward for each valid action."""

    def __init__(self, observation_space=SPACES["box"], action_space=SPACES["discrete"]):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps_left = self.np_random.integers(1, 7)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps_left -= 1
        flat = spaces.flatten(self.action_space, action)
        reward = float(flat @ np.arange(1, len(flat) + 1))
        return self.observation_space.sample(), reward, bool(self.steps_left == 0), False, {}


class GoesBad(Counter):
    """Gives `value` in `field` at step 2."""

    observation_space = spaces.Dict(position=spaces.Box(-np.inf, np.inf, (1,)))

    def __init__(self, field=None, value=np.nan):
        super().__init__(length=4)
        self.field, self.value = field, value

    def observe(self):
        is_bad = self.time == 2 and self.field == "observation"
        return {"position": np.array([self.value if is_bad else 0.0], np.float32)}

    def step(self, action):
        self.reward = self.value if self.time == 1 and self.field == "reward" else 1.0
        return super().step(action)


class Faulty(Counter):
    """Does as `fault` says, at step 2 or in `reset`. With `once`, only if that file is missing."""

    def __init__(self, fault=None, once=None):
        super().__init__(length=4)
        if fault == "constructor":
            raise KeyError("no such level")
        self.fault, self.once = fault, once

    def reset(self, *, seed=None, options=None):
        if self.fault == "reset":
            raise KeyError("no such level")
        return super().reset(seed=seed, options=options)

    def step(self, action):
        observation, _, *flags, info = super().step(action)
        reward = self.np_random.random() + action
        if self.time == 2 and self.fault and not (self.once and os.path.exists(self.once)):
            if self.once:
                pathlib.Path(self.once).touch()
            observation, info = self.misbehave(observation, info)
        return observation + self.np_random.random(), reward, *flags, info

    def misbehave(self, observation, info):
        match self.fault:
            case "step":
                raise KeyError("no such level")
            case "two_arguments":
                raise TwoArgumentError("lava", 7)
            case "unpicklable_error":
                raise RuntimeError("holds a lock", threading.Lock())
            case "exit":
                os._exit(3)
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                time.sleep(1000)
            case "hold_gil":
                re.match("(a+)+$", "a" * 99 + "b")
            case "shape":
                return np.float32(1), info
            case "info":
                return observation, {"lock": threading.Lock()}
            case "print":
                print("hello from an environment")
            case "child":
                self.child_pid = subprocess.Popen(["sleep", "1000"]).pid
        return observation, info

    def pid(self):
        return os.getpid()

    def evaluate(self, function):
        return function()


class TwoArgumentError(Exception):
    def __init__(self, what, where):
        super().__init__(f"{what} at {where}")


class LeavingAgents:
    """A PettingZoo parallel environment in which agent `i` leaves after `i + 1` steps."""

    possible_agents = ("a", "b", "c")
    metadata = {"name": "leaving_agents"}
    render_mode = None

    def observation_space(self, agent):
        return spaces.Box(0.0, 9.0, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        self.place = np.random.default_rng(seed).random()
        return self._each(np.array([0, self.place])), self._each({})

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        rewards = {agent: 1.0 + action for agent, action in actions.items()}
        terminated = {agent: agent == self.agents[0] for agent in self.agents}
        result = self._each(np.array([self.time, self.place])), rewards, terminated
        result += self._each(False), self._each({})
        self.agents = self.agents[1:]
        return result

    def _each(self, value):
        return dict.fromkeys(self.agents, value)


class Cue(gym.Env):
    """Shows `base + size * bit` for 8 steps, and pays for naming the bit. Chance scores 4."""

    action_space = spaces.Discrete(2)

    def __init__(self, observation_space=None, base=0.0, size=1.0, pay=1.0):
        self.observation_space = observation_space or spaces.Box(-np.inf, np.inf, (1,))
        self.base, self.size, self.pay = base, size, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def step(self, action):
        reward, self.time = self.pay * (action == self.bit), self.time + 1
        return self.show(), reward, self.time == 8, False, {}

    def show(self):
        self.bit, space = self.np_random.integers(2), self.observation_space
        return np.full(space.shape, self.base + self.size * self.bit, space.dtype)


class OneAllowed(gym.Env):
    """Allows one of four actions at each step, and raises at the others.

    It says which in `where`: "info", "step_info" (its first action is free), "method" or
    "observation".
    """

    action_space = spaces.Discrete(4)

    def __init__(self, where):
        self.where = where
        parts = {"x": spaces.Box(0.0, 1.0, (1,))}
        if where == "observation":
            parts["action_mask"] = spaces.Box(0, 1, (4,), np.int8)
        if where == "method":
            self.action_masks = lambda: self.mask
        self.observation_space = spaces.Dict(parts)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps_left = self.np_random.integers(2, 9)
        observation, info = self.show()
        if self.where == "step_info":
            self.mask, info = np.ones(4, np.int8), {}
        return observation, info

    def step(self, action):
        if not self.mask[action]:
            raise RuntimeError(f"{action} is forbidden")
        self.steps_left -= 1
        observation, info = self.show()
        return observation, 1.0, bool(self.steps_left == 0), False, info

    def show(self):
        self.mask = np.eye(4, dtype=np.int8)[self.np_random.integers(4)]
        offer = {"action_mask": self.mask}
        observation = {
            "x": np.zeros(1, np.float32),
            **(offer if self.where == "observation" else {}),
        }
        return observation, offer if "info" in self.where else {}


class GlobalNoise(Counter):
    """Draws from the global generators: once when it is made, and at each step."""

    def __init__(self):
        super().__init__()
        self.offset = np.random.random()  # noqa: NPY002

    def observe(self):
        return np.float32([self.offset + np.random.random() + random.random()])  # noqa: NPY002


class GivesInfo(Counter):
    def __init__(self, info):
        super().__init__()
        self.info = info

    def reset(self, **arguments):
        return super().reset(**arguments)[0], self.info

    def step(self, action):
        return *super().step(action)[:4], self.info


def remembering():
    return gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))


def process_facts(env):
    return list(sys.modules), os.getpid()


class InDict(gym.ObservationWrapper):
    """Gives the observation as `"image"`, alone or beside a vector that tells nothing."""

    def __init__(self, env, beside):
        super().__init__(env)
        others = {"vector": spaces.Box(-1.0, 1.0, (2,))} if beside else {}
        self.observation_space = spaces.Dict(image=env.observation_space, **others)

    def observation(self, observation):
        parts = {"image": observation, "vector": self.np_random.random(2, np.float32)}
        return {key: parts[key] for key in self.observation_space}


class Pictures(gym.Env):
    """Shows random images for a random number of steps, and pays for an action that fits one."""

    observation_space, action_space = IMAGE_SPACE, spaces.Discrete(3)
    most_steps, gives_masks, ignores_seeds = 6, False, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=int.from_bytes(os.urandom(4)) if self.ignores_seeds else seed)
        self.steps_left = self.np_random.integers(1, self.most_steps + 1)
        return self.show()

    def step(self, action):
        self.steps_left -= 1
        reward = float(self.image[0, 0, action]) / 255
        image, info = self.show()
        return image, reward, bool(self.steps_left == 0), False, info

    def show(self):
        self.image = self.np_random.integers(0, 256, IMAGE_SPACE.shape, np.uint8)
        info = {"action_mask": np.arange(3) != self.image[1, 1, 1] % 3}
        return self.image, info if self.gives_masks else {}

    def evaluate(self, function):
        return function()


class Reconfigured(gym.Env):
    """Takes the action space that `configure` names, at once or at its next reset.

    It lasts 40 steps, and fails at an action outside its space.
    """

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, action_space):
        self.action_space = self.next_space = action_space

    def configure(self, space, at_once=False):
        self.next_space = space
        self.action_space = space if at_once else self.action_space

    def reset(self, *, seed=None, options=None):
        self.action_space, self.time = self.next_space, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time += 1
        return np.zeros(1, np.float32), 0.0, self.time == 40, False, {}
