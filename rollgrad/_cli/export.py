"""usage: rollgrad export RUN [--flags]

Writes the policy in a run's folder as an ONNX file, a SavedModel or a LiteRT file, from raw
observations to the most likely actions. Its wrappers and any recurrent state are included.
"""

import pathlib
from collections.abc import Sequence
from typing import Any

from absl import flags

from rollgrad._cli import run_flags
from rollgrad._runs import run_folder

_OTHER_NAMES = {"savedmodel": "saved_model", "tflite": "litert"}


def define_flags(flag_values: flags.FlagValues) -> None:
    run_flags.define_source(flag_values)
    own: dict[str, Any] = {"flag_values": flag_values, "case_sensitive": False}
    formats = [*run_folder.EXPORTS, *_OTHER_NAMES]
    flags.DEFINE_enum("format", None, formats, "By default that of --out, or onnx.", **own)
    where = "RUN/policy.onnx, RUN/saved_model or RUN/policy.tflite by default."
    flags.DEFINE_string("out", None, f"The file or the folder; {where}", flag_values)
    flags.DEFINE_string("role", None, "In a run with roles, only this one's.", flag_values)
    flags.DEFINE_list("part_of_env", [], "Wrappers that the file's user will apply.", flag_values)


def run(flag_values: flags.FlagValues, arguments: Sequence[str]) -> None:
    chosen = flag_values.format or "onnx"
    name = pathlib.Path(run_folder.EXPORTS[_OTHER_NAMES.get(chosen, chosen)])
    out = flag_values.out and pathlib.Path(flag_values.out).expanduser()
    if out and flag_values.format and ("" if out.is_dir() else out.suffix.lower()) != name.suffix:
        needed = f"end in {name.suffix}" if name.suffix else "be a folder without a suffix"
        raise ValueError(f"With --format={chosen}, --out must {needed}; got {out}.")
    with run_flags.load(flag_values, arguments, takes_roles=True, n_envs=1) as saved:
        from rollgrad._exports.export import export_policy

        team = run_flags.by_role(saved.policy)
        if flag_values.role is not None:
            if flag_values.role not in team:
                raise ValueError(
                    f"The run has no role {flag_values.role!r}, but {[*filter(None, team)]}."
                )
            team = {flag_values.role: team[flag_values.role]}
        if out and len(team) > 1:
            raise ValueError(f"--out takes one policy. Name one of {list(team)} with --role.")
        masks = None if run_flags.uses_masks(flag_values, saved) else False
        for role, policy in team.items():
            path = out or run_folder.of_role(arguments[0], role) / name
            env = saved.env.of_role(role) if role else saved.env
            inputs, outputs = export_policy(
                policy, path, env, action_masks=masks, part_of_env=flag_values.part_of_env
            )
            print(f"{path}: from {', '.join(inputs)} to {', '.join(outputs)}")
