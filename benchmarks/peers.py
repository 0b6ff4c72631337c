"""What rollgrad is measured against. Each function returns a `run()` that counts its steps."""

import functools
import importlib
import itertools
import pathlib
import sys
from unittest import mock

import gymnasium as gym
import numpy as np


def floor(env_id, n_envs, n_episodes=None):
    """A bare loop that only steps the environments, with actions drawn beforehand."""
    envs = [gym.make(env_id) for _ in range(n_envs)]
    envs[0].action_space.seed(0)
    actions = itertools.cycle([envs[0].action_space.sample() for _ in range(4099)])

    def run():
        live, n_left, n_steps = envs, (n_episodes or n_envs) - n_envs, 0
        for env in live:
            env.reset()
        while live:
            n_steps += len(live)
            going_on = []
            for env, action in zip(live, actions, strict=False):
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    if not n_left:
                        continue
                    n_left -= 1
                    env.reset()
                going_on.append(env)
            live = going_on
        return n_steps

    return run


def sb3_vec_env(stack, env_id, n_envs, kind):
    from stable_baselines3.common import vec_env

    factories = [functools.partial(gym.make, env_id)] * n_envs
    # A fork, so that each of its processes need not import PyTorch and TensorFlow again.
    options = {"start_method": "fork"} if kind == "SubprocVecEnv" else {}
    env = getattr(vec_env, kind)(factories, **options)
    stack.callback(env.close)
    return env


def sb3_a2c(env, n_steps, layer_norm=False):
    """Stable-Baselines3's A2C, 64x64 tanh: one rollout of `n_steps` and one gradient."""
    import stable_baselines3
    from torch import nn

    options = {}
    if layer_norm:
        options["activation_fn"] = lambda: nn.Sequential(nn.LayerNorm(64), nn.Tanh())
    model = stable_baselines3.A2C(
        "MlpPolicy", env, n_steps=n_steps, policy_kwargs=options, device="cpu"
    )
    return _one_update(model)


def sb3_recurrent_ppo(env, n_steps):
    """sb3-contrib's RecurrentPPO: one rollout, and one pass in one minibatch.

    It has no GRU. It gets one LSTM of 64, which its critic shares, and no other hidden layer.
    """
    import sb3_contrib

    network = {
        "lstm_hidden_size": 64,
        "net_arch": [],
        "shared_lstm": True,
        "enable_critic_lstm": False,
    }
    options = {"n_steps": n_steps, "batch_size": n_steps * env.num_envs, "n_epochs": 1}
    return _one_update(
        sb3_contrib.RecurrentPPO(
            "MlpLstmPolicy", env, policy_kwargs=network, device="cpu", **options
        )
    )


def _one_update(model):
    import torch

    torch.set_num_threads(1)  # Its fastest setting for networks this small.
    n_steps = model.n_steps * model.n_envs

    def run():
        model.learn(n_steps, reset_num_timesteps=False)
        return n_steps

    return run


def stepping(env, n_steps=200):
    """Only steps a Stable-Baselines3 `VecEnv`."""
    actions = np.array([env.action_space.sample() for _ in range(env.num_envs)])
    env.reset()

    def run():
        for _ in range(n_steps):
            env.step(actions)
        return n_steps * env.num_envs

    return run


def import_gymnax(release):
    """Returns that release, from a folder of its own. All share one JAX."""
    folder = pathlib.Path(sys.prefix, f"gymnax-{release}")
    if not folder.exists():
        raise ModuleNotFoundError(f"gymnax {release} is not installed. Run scripts/install-peers.")
    for name in [name for name in sys.modules if name.partition(".")[0] == "gymnax"]:
        del sys.modules[name]
    with mock.patch.object(sys, "path", [str(folder), *sys.path]):
        return importlib.import_module("gymnax")


def gymnax_reinforce(release, n_envs, n_steps=200, *, with_adam):
    """Pendulum in gymnax: a scanned rollout, then the REINFORCE gradient, all in one `jit`."""
    import jax
    import jax.numpy as jnp
    import optax

    env, settings = import_gymnax(release).make("Pendulum-v1")
    sizes = (3, 64, 64, 1)
    keys = jax.random.split(jax.random.key(0), len(sizes))
    layers = [
        (jax.random.normal(key, shape) / shape[0] ** 0.5, jnp.zeros(shape[1]))
        for key, shape in zip(keys, itertools.pairwise(sizes), strict=False)
    ]

    def mean(layers, values):
        for kernel, bias in layers[:-1]:
            values = jnp.tanh(values @ kernel + bias)
        return values @ layers[-1][0] + layers[-1][1]

    def loss(weights, observations, actions, returns):
        layers, log_std = weights
        log_probs = jax.scipy.stats.norm.logpdf(
            actions, mean(layers, observations), jnp.exp(log_std)
        )
        return -(log_probs.sum(-1) * returns).sum(0).mean()

    def gradient(weights, key):
        def step(carry, key):
            observations, states = carry
            noise = jnp.exp(weights[1]) * jax.random.normal(key, (n_envs, 1))
            actions = mean(weights[0], observations) + noise
            # step_env, and not step, which would also pay for an auto-reset.
            *carry, rewards, _, _ = jax.vmap(env.step_env, (None, 0, 0, None))(
                key, states, actions, settings
            )
            return tuple(carry), (observations, actions, rewards)

        reset_key, step_key = jax.random.split(key)
        start = jax.vmap(env.reset, (0, None))(jax.random.split(reset_key, n_envs), settings)
        _, (*steps, rewards) = jax.lax.scan(step, start, jax.random.split(step_key, n_steps))
        _, returns = jax.lax.scan(
            lambda later, now: (now + 0.99 * later,) * 2, jnp.zeros(n_envs), rewards, reverse=True
        )
        return jax.grad(loss)(weights, *steps, returns)

    weights, adam = (layers, jnp.zeros(())), optax.adam(1e-4)
    state = weights, adam.init(weights), 0

    @jax.jit
    def iteration(weights, moments, count):
        gradients = gradient(weights, jax.random.key(count))
        if with_adam:
            updates, moments = adam.update(gradients, moments)
            weights = optax.apply_updates(weights, updates)
        return (weights, moments, count + 1), gradients

    def run():
        nonlocal state
        state, _ = jax.block_until_ready(iteration(*state))
        return n_envs * n_steps

    return run
