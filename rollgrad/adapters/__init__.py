"""A batch in the form that other libraries' trainers take. Closing an adapter closes the batch."""

from typing import Any

from gymnasium import vector

from rollgrad._support import extras
from rollgrad.adapters._auto_reset import AutoResetEnv, AutoResetStep
from rollgrad.adapters._gymnasium import GymnasiumAdapter
from rollgrad.batch_env import BatchEnv

__all__ = ["AutoResetEnv", "AutoResetStep", "to_gymnasium", "to_sb3"]


def to_gymnasium(
    env: BatchEnv, *, autoreset_mode: vector.AutoresetMode | str = vector.AutoresetMode.NEXT_STEP
) -> vector.VectorEnv[Any, Any, Any]:
    """Returns a Gymnasium `VectorEnv` that behaves like `SyncVectorEnv`.

    Args:
        env: The batch.
        autoreset_mode: `NEXT_STEP`, which most of Gymnasium's vector wrappers need; or
            `SAME_STEP`, which puts `"final_obs"` and `"final_info"` in the infos.
    """
    return GymnasiumAdapter(env, autoreset_mode)


def to_sb3(env: BatchEnv, *, episode_infos: bool = True) -> Any:
    """Returns a Stable-Baselines3 `VecEnv` that behaves like `DummyVecEnv`. Needs the `sb3` extra.

    Args:
        env: The batch.
        episode_infos: Put `info["episode"]` on each episode's last step, as a `Monitor` would.
            An environment that has a monitor of its own is left to that.
    """
    extras.import_extra("stable_baselines3", "sb3")
    from rollgrad.adapters._sb3 import SB3Adapter

    return SB3Adapter(env, episode_infos)
