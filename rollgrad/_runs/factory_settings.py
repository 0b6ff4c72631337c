"""Sets in a loaded run's batch what its factory had set."""

import warnings
from collections.abc import Callable, Collection

from rollgrad._batches import as_made
from rollgrad._batches.changes import Changes
from rollgrad._runs import blueprint
from rollgrad._support import global_random, state
from rollgrad.batch_env import BatchEnv

N_COPIES = 3


def restore(
    stored: blueprint.Blueprint,
    env: BatchEnv,
    make_copies: Callable[[], BatchEnv],
    but: Collection[str],
) -> None:
    """Compares the stored environments with plain ones, and makes up the difference.

    Args:
        stored: Of the run.
        env: The new batch.
        make_copies: Makes `N_COPIES` environments in this process, with the run's own arguments.
        but: The attributes and the layers that the caller has chosen.
    """
    if "as_made" not in stored.environments:
        return
    with blueprint.reading(blueprint.MEMBER):
        noted = as_made.NotedBatch(state.from_leaf(stored.environments["as_made"]), len(env))
    if not any(map(noted.differs_from, env.batch_core.apply(0, as_made.read))):
        return
    try:
        with global_random.left_as_found(), make_copies() as copies:
            plain, played = copies.batch_core.apply(None, as_made.read), []
            if noted.has_played:
                copies.batch_core.apply(None, as_made.play)
                played = copies.batch_core.apply(None, as_made.read)
    except Exception as error:  # A simulator may allow no second copy.
        warnings.warn(
            f"What the run's factory set in its environments is left out, since no copies can be "
            f"made to compare them with: {error} Pass load_run a batch as env=.",
            stacklevel=3,
        )
        return
    with blueprint.reading(blueprint.MEMBER):
        found = [x for x in noted.settings(plain, played) if not {x.name, x.layer} & set(but)]
    blueprint.check_are_held(found)
    changes = Changes()
    for setting in found:
        changes.add(setting)
    env.batch_core.catch_up(changes)
