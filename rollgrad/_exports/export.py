"""`export_policy`: a file in any format, tried on visited observations before it is kept."""

import pathlib
from collections.abc import Sequence
from typing import Any

from rollgrad._agents import agent as agents
from rollgrad._agents.agent import Agent
from rollgrad._agents.by_hand import EnvInterface
from rollgrad._exports import formats, visiting
from rollgrad._exports.step import ExportedStep
from rollgrad._files import files
from rollgrad._files.files import PathLike
from rollgrad._runs import policy_files
from rollgrad._spaces.action_masks import needed_of
from rollgrad._support.errors import one_line
from rollgrad._tensorflow import agreement
from rollgrad._tracing.protocols import PolicyLike
from rollgrad._tracing.view import PolicyView
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec


def export_policy(
    policy: PolicyLike,
    path: PathLike,
    env: BatchEnv,
    *,
    action_masks: bool | None = None,
    env_spec: EnvSpec | None = None,
    part_of_env: Sequence[str] = (),
) -> tuple[list[str], list[str]]:
    """Writes a file that gives the policy's most likely actions for the raw environment.

    Its input is `observation`, or for a Dict or Tuple `observation.KEY` for each part that the
    policy's `inputs` need, with a row for each episode; its output is `action`, likewise. A
    recurrent policy or stacked frames add the inputs `state_0`, ...: zeros at an episode's start,
    and then the last `next_state_0`, ....

    The policy first plays some 200 steps, on which the file must act as it does.

    Args:
        policy: One with `get_dist` that can be traced.
        path: Ends in `.onnx`, or in `.tflite` for LiteRT; or has no suffix, for the folder of a
            SavedModel. The signature of those two is `serving_default`.
        env: The batch that it acts on. What its wrappers do now goes into the file, as in
            `save_policy`.
        action_masks: Whether there is the boolean input `action_mask`, `[rows, choices]`. By
            default there is if the environment gives masks, other than in a Dict observation.
        env_spec: As for `save_policy`.
        part_of_env: Likewise.

    Returns:
        The names of the inputs, and those of the outputs.
    """
    path = pathlib.Path(path)
    kind = _format_of(path)
    spec = policy_files.spec_of(policy, env, env_spec)
    surroundings = agents.surroundings_on(policy, env, spec).declaring(part_of_env)
    levels = policy_files.check_takes_raw(surroundings)
    acting = Agent(policy, surroundings, is_whole=True).at(levels)
    view, whole = PolicyView(acting), EnvInterface(*surroundings.spaces_at(levels))
    are_observed = surroundings.masks == agents.IN_OBSERVATIONS
    needed = needed_of(whole, view.inputs, with_masks=are_observed and not action_masks)
    snapshot = view.at(EnvSpec(EnvInterface(needed, whole.action_space)))
    if snapshot.trace is None:
        raise ValueError("Only a policy with get_dist that can be traced can be exported.")
    uses_masks = surroundings.masks != agents.IGNORED if action_masks is None else action_masks
    episodes = visiting.visit(policy, env, surroundings, levels, uses_masks or are_observed)
    if action_masks is None:
        are_given = episodes[0][1] is not None if episodes else surroundings.masks == agents.GIVEN
        action_masks = are_given and not are_observed
    with files.atomic_path(path) as partial:
        try:
            step = ExportedStep(snapshot, takes_masks=action_masks, observes_masks=are_observed)
            kind.write(step, partial)
        except (NotImplementedError, ValueError) as error:
            raise ValueError(f"The policy cannot be exported to {kind.title}: {error}") from None
        _check(kind, partial, step, step.cases(episodes), snapshot.rounding)
    return step.inputs, step.outputs


def _format_of(path: pathlib.Path) -> formats.Format:
    kind = formats.BY_SUFFIX.get("" if path.is_dir() else path.suffix.lower())
    if kind is None or (path.is_dir() and path.suffix.lower() in (".onnx", ".tflite")):
        raise ValueError(
            "An export is a file that ends in .onnx or .tflite, or a folder without a suffix for a "
            f"SavedModel; got {path}."
        )
    if kind is formats.BY_SUFFIX[""] and path.exists():
        names = {each.name for each in path.iterdir()} if path.is_dir() else {path.name}
        if others := sorted(names - {"saved_model.pb", "variables", "assets", "fingerprint.pb"}):
            raise FileExistsError(
                f"A SavedModel would replace {path}, and so lose {others[0]}. Name a new folder."
            )
    return kind


def _check(
    kind: formats.Format, path: pathlib.Path, step: ExportedStep, cases: Any, rounding: float
) -> None:
    inputs, expected = cases
    try:
        found = kind.run(path, dict(zip(step.inputs, inputs, strict=True)))
    except Exception as error:  # The runtimes' errors share no other base.
        raise ValueError(
            f"The policy cannot be exported to {kind.title}, which fails to run it: "
            f"{one_line(str(error))}"
        ) from None
    for name, wanted in zip(step.outputs, expected, strict=True):
        if not agreement.are_close([wanted], [found[name]], 10 * rounding):
            raise ValueError(
                f"As {kind.title}, the policy would give another {name} than it does, so "
                "nothing is written. Try another format."
            )
