"""One run of PPO in each library, with equal settings and networks.

Each function does its imports, and returns `run(n_iterations, tick)`, which makes the environments
and the networks, trains, and calls `tick()` after each iteration.
"""

import dataclasses
import functools
import tempfile


@dataclasses.dataclass(frozen=True)
class Case:
    env_id: str
    peer: str = "Stable-Baselines3"
    backend: str = "serial"
    n_workers: int | None = None
    layer_norm: bool = False
    normalize: bool = False
    monitor: bool = False
    lstm: bool = False
    n_envs: int = 16
    epochs: int = 10
    n_iterations: int = 20
    n_steps: int = 128
    minibatch: int = 256

    @property
    def is_atari(self):
        return self.env_id.startswith("ALE/")


WIDTH, CNN_WIDTH = 64, 256
RATE, DISCOUNT, LAMBDA, CLIP, VALUE_WEIGHT, MAX_NORM = 3e-4, 0.99, 0.95, 0.2, 0.5, 0.5


def make_env(env_id):
    import gymnasium as gym

    if not env_id.startswith("ALE/"):
        return gym.make(env_id)
    return gym.wrappers.AtariPreprocessing(gym.make(f"ale_py:{env_id}", frameskip=1))


def rollgrad(case):
    import gymnasium as gym
    import keras

    from benchmarks import own_policies
    from rollgrad import batch_env, policies, training, wrappers

    train = training.train

    def networks_for(env):
        if case.layer_norm:
            critic = keras.Sequential([own_policies.layer_norm_body(), keras.layers.Dense(1)])
            if isinstance(env.action_space, gym.spaces.Discrete):
                return own_policies.LayerNormChooser(int(env.action_space.n)), critic
            return own_policies.LayerNormActor(env.action_space.shape[0]), critic
        sizes = () if case.is_atari else [WIDTH] * 2
        policy = policies.make_policy(
            env, hidden_sizes=sizes, recurrent="lstm" if case.lstm else None
        )
        return policy, own_policies.LSTMValues() if case.lstm else None

    def run(n_iterations, tick):
        keras.utils.set_random_seed(0)
        source = functools.partial(make_env, case.env_id) if case.is_atari else case.env_id
        options = {"backend": case.backend, "n_workers": case.n_workers}
        with (
            tempfile.TemporaryDirectory() as folder,
            batch_env.make_batch_env(
                source, case.n_envs, monitor_dir=folder if case.monitor else None, **options
            ) as env,
        ):
            env = wrappers.FrameStack(env, 4) if case.is_atari else env
            env = wrappers.Normalize(env) if case.normalize else env
            policy, critic = networks_for(env)
            train(
                env,
                policy,
                value_network=critic,
                value_activation="tanh" if critic is None else None,
                seed=0,
                algorithm="ppo",
                segment_steps=case.n_steps,
                epochs=case.epochs,
                minibatch_size=case.minibatch,
                learning_rate=RATE,
                anneal=False,
                discount=DISCOUNT,
                gae_lambda=LAMBDA,
                clip=CLIP,
                value_weight=VALUE_WEIGHT,
                max_gradient_norm=MAX_NORM,
                iterations=n_iterations,
                callbacks=[lambda _: tick()],
                show_progress=False,
            )

    return run


def stable_baselines3(case):
    import sys

    sys.modules["tensorflow"] = None  # TensorBoard would import it, and it would count as memory.
    import torch
    from sb3_contrib import RecurrentPPO
    from stable_baselines3 import PPO
    from stable_baselines3.common import torch_layers, vec_env
    from torch import nn

    if not case.is_atari:
        torch.set_num_threads(1)  # Its fastest setting for networks this small.
    torch.optim.Adam([torch.zeros(1)])  # The first optimiser imports more of Torch.

    class TwoLayers(torch_layers.BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, WIDTH)
            first, second = nn.Linear(space.shape[0], WIDTH), nn.Linear(WIDTH, WIDTH)
            self.layers = nn.Sequential(first, nn.Tanh(), second, nn.Tanh())

        def forward(self, observations):
            return self.layers(observations)

    def make_one():
        import gymnasium as gym

        env = make_env(case.env_id)
        return gym.wrappers.FrameStackObservation(env, 4) if case.is_atari else env

    def run(n_iterations, tick):
        factories = [make_one] * case.n_envs
        env = vec_env.DummyVecEnv(factories)
        network = {}
        if case.is_atari:
            network = {"share_features_extractor": False}
            network["features_extractor_kwargs"] = {"features_dim": CNN_WIDTH}
        elif case.layer_norm:
            network = {"activation_fn": lambda: nn.Sequential(nn.LayerNorm(WIDTH), nn.Tanh())}
        elif case.lstm:  # As ours: the two layers come before the LSTM, in each network.
            network = {"features_extractor_class": TwoLayers, "share_features_extractor": False}
            network |= {"net_arch": [], "lstm_hidden_size": WIDTH}
        model = (RecurrentPPO if case.lstm else PPO)(
            "CnnPolicy" if case.is_atari else "MlpLstmPolicy" if case.lstm else "MlpPolicy",
            env,
            n_steps=case.n_steps,
            n_epochs=case.epochs,
            batch_size=case.minibatch,
            learning_rate=RATE,
            gamma=DISCOUNT,
            gae_lambda=LAMBDA,
            clip_range=CLIP,
            vf_coef=VALUE_WEIGHT / 2,  # Its squared error is not halved.
            max_grad_norm=MAX_NORM,
            policy_kwargs=network,
            seed=0,
            device="cpu",
        )
        for _ in range(n_iterations):
            model.learn(case.n_steps * case.n_envs, reset_num_timesteps=False)
            tick()

    return run


def rejax(case):
    import jax
    import rejax

    def run(n_iterations, tick):
        algorithm = rejax.PPO.create(
            env=case.env_id,
            agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (WIDTH, WIDTH)},
            num_envs=case.n_envs,
            num_steps=case.n_steps,
            num_epochs=case.epochs,
            num_minibatches=case.n_envs * case.n_steps // case.minibatch,
            learning_rate=RATE,
            gamma=DISCOUNT,
            gae_lambda=LAMBDA,
            clip_eps=CLIP,
            vf_coef=VALUE_WEIGHT,
            ent_coef=0.0,
            max_grad_norm=MAX_NORM,
            normalize_observations=case.normalize,
            normalize_rewards=case.normalize,
            total_timesteps=n_iterations * case.n_envs * case.n_steps,
            eval_freq=case.n_envs * case.n_steps,
            skip_initial_evaluation=True,
        )
        # The tick stands in the place of its evaluation.
        algorithm = algorithm.replace(
            eval_callback=lambda *_: jax.debug.callback(tick, ordered=True)
        )
        jax.block_until_ready(jax.jit(algorithm.train)(jax.random.PRNGKey(0)))
        jax.effects_barrier()

    return run


def rltools(case):
    import gymnasium as gym
    import rltools

    def make_one():
        # It needs actions from -1 to 1. A wrapper that rescaled them would cost it time.
        env = gym.make(case.env_id)
        env.action_space = gym.spaces.Box(-1, 1, env.action_space.shape)
        return env

    # It compiles C++ here, once. It has no clipping of gradients, and no weight for the values.
    compiled = rltools.PPO(
        make_one,
        force_blas=True,
        enable_evaluation=False,
        interface_name=f"passes_{case.epochs}_steps_{case.n_steps}",
        N_ENVIRONMENTS=case.n_envs,
        ON_POLICY_RUNNER_STEPS_PER_ENV=case.n_steps,
        N_EPOCHS=case.epochs,
        BATCH_SIZE=case.minibatch,
        STEP_LIMIT=10**6,
        OPTIMIZER_ALPHA=RATE,
        GAMMA=DISCOUNT,
        LAMBDA=LAMBDA,
        EPSILON_CLIP=CLIP,
        INITIAL_ACTION_STD=1.0,
        ACTION_ENTROPY_COEFFICIENT=0.0,
        ACTOR_HIDDEN_DIM=WIDTH,
        CRITIC_HIDDEN_DIM=WIDTH,
        ACTOR_ACTIVATION_FUNCTION="TANH",
        CRITIC_ACTIVATION_FUNCTION="TANH",
    )

    def run(n_iterations, tick):
        state = compiled.State(0)
        for _ in range(n_iterations):
            state.step()
            tick()

    return run


LIBRARIES = {
    "rollgrad": rollgrad,
    "Stable-Baselines3": stable_baselines3,
    "sb3-contrib": stable_baselines3,
    "rejax": rejax,
    "RLtools": rltools,
}
