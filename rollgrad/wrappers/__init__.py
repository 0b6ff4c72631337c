"""Wrappers around a whole batch. Each is a `BatchEnv` itself, and sees only live steps.

They give the same results on every backend. For resizing, grey scale or Atari preprocessing,
pass Gymnasium's own wrappers to `make_batch_env(..., wrappers=[...])`.
"""

from rollgrad._batches.backends.protocol import Outcome
from rollgrad._batches.watching import EndedEpisode
from rollgrad.wrappers._batch_wrapper import BatchWrapper
from rollgrad.wrappers._check_finite import CheckFinite
from rollgrad.wrappers._episode_monitor import EpisodeMonitor
from rollgrad.wrappers._frame_stack import FrameStack
from rollgrad.wrappers._graph_stage import GraphStage
from rollgrad.wrappers._moments import Moments
from rollgrad.wrappers._normalize import Normalize
from rollgrad.wrappers._scale_reward import ScaleReward
from rollgrad.wrappers._stage import Stage

__all__ = [
    "BatchWrapper",
    "CheckFinite",
    "EndedEpisode",
    "EpisodeMonitor",
    "FrameStack",
    "GraphStage",
    "Moments",
    "Normalize",
    "Outcome",
    "ScaleReward",
    "Stage",
]
