"""`--backend=auto`: workers, wherever they save time and run the task as one process would."""

import dataclasses
import functools
import json
from typing import Any

import numpy as np

from rollgrad._batches import env_sources
from rollgrad._runs import settings as settings_module
from rollgrad._runs.settings import Settings
from rollgrad._spaces import spaces
from rollgrad._support import global_random, trees
from rollgrad._workers.process_transport import ProcessTransport

# Their steps take so little time that a short run would not make up for starting workers.
_LIGHT = ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text")
_TRIAL_STEPS, _TRIAL_SEED = 100, 0


def choose(settings: Settings) -> str:
    """Returns `"serial"` or `"process"`. No clock has a say, so a command always means the same."""
    if settings.scoring == "workers":
        return "process"
    n_workers = settings.n_workers or ProcessTransport().default_n_workers()
    if min(n_workers, settings.n_envs) < 2 or settings.actor == "taped":
        return "serial"
    settings_module.split_wrappers(settings)  # It imports the modules that register ids.
    if env_sources.find_world(str(settings.env)):  # The trial below is for single agents.
        return "serial"
    entry_point = str(env_sources.find_spec(str(settings.env)).entry_point)
    return "serial" if entry_point.startswith(_LIGHT) or not _suits_workers(settings) else "process"


def _suits_workers(settings: Settings) -> bool:
    """Tries two copies in a worker, so that nothing which they change is changed here."""
    trial = dataclasses.replace(settings, backend="process", n_envs=2, n_workers=1)
    seed_globals = functools.partial(global_random.seed, _TRIAL_SEED)
    try:
        with settings_module.make_raw_env(trial, initializer=seed_globals) as env:
            acts_there = all(each.runs_in_workers for each in env.batch_wrappers)
            return acts_there and all(env.batch_core.backend.run(_keep_to_themselves))
    except Exception:  # Any fault that is not of the worker comes again in this process.
        return False


def _keep_to_themselves(group: Any) -> bool:
    """Says whether the copies leave the global generators alone, and share no other."""
    slots, untouched = np.arange(2), _seeded_globals()
    actions, has_ended = spaces.varied(group.layout.action_space, _TRIAL_STEPS), True
    for step in range(_TRIAL_STEPS):
        if _global_state() != untouched:
            return False
        if has_ended:  # A worker then seeds its global generators again, with the same number.
            seen, has_ended = group.reset(slots, [_TRIAL_SEED] * 2, None)[:1], False
        else:
            outcome = group.step(slots, trees.take(actions, [step] * 2))
            seen, has_ended = outcome[:5], outcome.terminated[0] or outcome.truncated[0]
        if not all(np.array_equal(*leaf) for leaf in trees.leaves(tuple(seen))):
            return False
    return _global_state() == untouched


def _seeded_globals() -> str:
    with global_random.left_as_found():
        global_random.seed(_TRIAL_SEED)
        return _global_state()


def _global_state() -> str:
    return json.dumps(global_random.get_state(), default=np.ndarray.tolist)
