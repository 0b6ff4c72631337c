"""Steps a second of collect + returns + loss + gradient, beside the floor and the peers.

scripts/loopback-only python -m benchmarks.throughput [--only=serial,xla]
"""

import contextlib

import numpy as np
from absl import app, flags

from benchmarks import harness, loopback, peers
from rollgrad import adapters, batch_env

PENDULUM, CHEETAH, CARTPOLE = "Pendulum-v1", "HalfCheetah-v5", "CartPole-v1"
EPISODE_STEPS = {PENDULUM: 200, CHEETAH: 1000}
TWO_WORKERS = {"backend": "process", "n_workers": 2}
NATIVE = {"backend": "tensorflow"}
GYMNAX = ["gymnax 0.0.9", "gymnax 1.1.0"]

A2C, RECURRENT_PPO = "SB3 A2C", "SB3 RecurrentPPO"

# group, policy, environment, slots, episodes, rollgrad's backend, and the peers.
RACES = [
    ("serial", "built-in", PENDULUM, 16, 16, {}, ["floor", "eager taping", A2C]),
    ("serial", "built-in", PENDULUM, 256, 256, {}, ["floor"]),
    ("serial", "built-in", CHEETAH, 16, 16, {}, ["floor"]),
    ("serial", "built-in", CARTPOLE, 16, 256, {}, ["floor"]),
    ("own", "own MLP", PENDULUM, 16, 16, {}, ["floor", A2C]),
    ("own", "own Beta", PENDULUM, 16, 16, {}, ["floor"]),
    ("own", "own GRU", PENDULUM, 16, 16, {}, ["floor", RECURRENT_PPO]),
    ("own", "built-in GRU", PENDULUM, 16, 16, {}, ["floor", RECURRENT_PPO]),
    ("process", "built-in", CHEETAH, 16, 16, TWO_WORKERS, ["floor", f"{A2C}, SubprocVecEnv"]),
    ("process", "own MLP", CHEETAH, 16, 16, TWO_WORKERS, ["floor"]),
    ("process", "built-in", PENDULUM, 64, 64, TWO_WORKERS, ["floor", f"{A2C}, SubprocVecEnv"]),
    ("adapter", "none", CHEETAH, 16, 16, TWO_WORKERS, ["SB3 SubprocVecEnv", "SB3 DummyVecEnv"]),
    ("envpool", "built-in", PENDULUM, 256, 256, {"backend": "envpool"}, ["floor"]),
    *(("xla", "built-in", PENDULUM, n, n, NATIVE, GYMNAX[:1]) for n in (16, 256, 2048)),
    *(
        ("compiled", kind, PENDULUM, n, n, NATIVE, names)
        for n in (16, 256, 2048)
        for kind, names in (
            ("built-in", [*GYMNAX, "without jit_compile"]),
            ("own LayerNorm", ["built-in"]),
            ("own MLP", ["built-in"]),
        )
    ),
    ("ray", "built-in", CHEETAH, 16, 16, {"backend": "ray", "n_workers": 2}, ["process backend"]),
]

_ONLY = flags.DEFINE_list("only", list(dict.fromkeys(race[0] for race in RACES)), "Groups to run.")
_ROUNDS = flags.DEFINE_integer("rounds", 9, "Turns for each contender; the median counts.")


def make_peer(stack, group, name, kind, env_id, n_envs, n_episodes):
    if name == "floor":
        return peers.floor(env_id, n_envs, n_episodes)
    if name in GYMNAX:
        return peers.gymnax_reinforce(name.split()[1], n_envs, with_adam=group == "compiled")
    if group == "compiled":
        env = batch_env.make_batch_env(env_id, n_envs, **NATIVE)
        return harness.compiled_step(env, jit_compile=name == "built-in")
    if name.startswith("SB3"):
        vector = "SubprocVecEnv" if name.endswith("SubprocVecEnv") else "DummyVecEnv"
        env = peers.sb3_vec_env(stack, env_id, n_envs, vector)
        if name == RECURRENT_PPO:
            return peers.sb3_recurrent_ppo(env, EPISODE_STEPS[env_id])
        if name.startswith(A2C):
            return peers.sb3_a2c(env, EPISODE_STEPS[env_id], layer_norm=kind == "own MLP")
        return peers.stepping(env)
    is_taped = name == "eager taping"
    env = batch_env.make_batch_env(env_id, n_envs, **({} if is_taped else TWO_WORKERS))
    return harness.gradient_step(stack.enter_context(env), actor="taped" if is_taped else "auto")


def rows(group, kind, env_id, n_envs, n_episodes, backend, names):
    if harness.TINY.value:
        n_envs = n_episodes = 2
    with contextlib.ExitStack() as stack:
        contenders = {
            name: make_peer(stack, group, name, kind, env_id, n_envs, n_episodes) for name in names
        }
        env = stack.enter_context(batch_env.make_batch_env(env_id, n_envs, **backend))
        if group == "adapter":
            contenders["rollgrad"] = peers.stepping(adapters.to_sb3(env))
        elif group == "compiled":
            contenders["rollgrad"] = harness.compiled_step(env, kind)
        else:
            contenders["rollgrad"] = harness.gradient_step(env, n_episodes, kind)
        rates, first_calls = harness.race(contenders, _ROUNDS.value)
    for name in names:
        ratios = rates["rollgrad"] / rates[name]
        low, ratio, high = np.percentile(ratios, (25, 50, 75))
        yield (
            "compiled" if group == "compiled" else backend.get("backend", "serial"),
            kind,
            f"{env_id} x {n_envs}",
            f"{np.median(rates['rollgrad']) / 1e3:.1f}k",
            name,
            f"{np.median(rates[name]) / 1e3:.1f}k",
            f"{ratio:.2f} ({low:.2f} to {high:.2f})",
            f"{first_calls['rollgrad']:.1f} / {first_calls[name]:.1f}",
        )


def main(_):
    if "ray" in _ONLY.value:
        loopback.require_loopback_only()
    header = (
        "backend",
        "policy",
        "task",
        "steps/s",
        "against",
        "its steps/s",
        "ratio",
        "first calls, s",
    )
    races = [race for race in RACES if race[0] in _ONLY.value]
    if harness.TINY.value:  # Of the races that have the same group and peers, one will do.
        races = list({(race[0], *race[-1]): race for race in races}.values())
    harness.print_table(header, (row for race in races for row in rows(*race)))


if __name__ == "__main__":
    app.run(main)
