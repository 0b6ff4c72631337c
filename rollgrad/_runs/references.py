"""The fixed policy that a learner stays near: where it comes from, and how a run keeps it."""

import os
import pathlib
from typing import Any, NamedTuple

from rollgrad._agents import agent as agents
from rollgrad._agents import parts, reading, whole
from rollgrad._files.files import PathLike
from rollgrad._runs import policy_files, run_folder
from rollgrad._support import global_random, value_texts
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec


class Reference(NamedTuple):
    """What a run keeps of its learner's `reference`.

    Attributes:
        is_used: Whether it has one.
        texts: By name, what a resumed run must have the same.
        file: The bytes of the file that it was read from, if any.
    """

    is_used: bool
    texts: dict[str, str]
    file: bytes | None = None


def give_to(
    learner: Any, env: BatchEnv, spec: EnvSpec, init_from: str | None, resumed: PathLike | None
) -> Reference:
    """Makes the `reference` of a learner that `wants_reference` a policy with frozen statistics.

    Args:
        learner: Its `reference` is a policy, a path, or `None` for `init_from`.
        env: The batch, with the statistics that the run starts from.
        spec: Of the run.
        init_from: That option.
        resumed: The folder of a run that is being resumed. Its copy takes the place of the file,
            which may have changed or gone.
    """
    given = None
    if getattr(learner, "wants_reference", False):
        given = init_from if learner.reference is None else learner.reference
    if given is None:
        return Reference(False, {"reference policy": "none"})
    for part in reading.read(env, spec, probe=False):
        if part.normalizes and part.kind == parts.GYMNASIUM:
            raise ValueError(
                f"A reference policy needs fixed statistics, but those of {part.name} move inside "
                "each environment. Use wrappers.Normalize in its place, or no reference."
            )
    texts, file = {}, None
    if isinstance(given, str | os.PathLike):
        path = _file_of(run_folder.source_of(given, env.batch_layout.role or ""), resumed)
        texts["reference"] = os.fspath(given)
        with global_random.left_as_found():
            learner.reference, file = policy_files.load_policy(path), path.read_bytes()
    # One that knows no wrappers takes the batch's as they are now, and keeps them so.
    agent = agents.of(learner.reference) or whole.for_training(learner.reference, env, spec)
    weights = [each.numpy() for each in getattr(learner.reference, "variables", ())]
    statistics = [each.state for each in agent.surroundings.parts if each.normalizes]
    texts["reference policy"] = value_texts.text_of([weights, statistics])
    return Reference(True, texts, file)


def _file_of(source: PathLike, resumed: PathLike | None) -> pathlib.Path:
    if resumed is not None and (own := pathlib.Path(resumed, run_folder.REFERENCE)).exists():
        return own
    if not (path := pathlib.Path(source).expanduser()).exists():
        raise FileNotFoundError(f"reference is {path}, which does not exist.")
    return run_folder.policy_path(path, best=False, snapshot=None) if path.is_dir() else path
