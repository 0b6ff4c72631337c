"""usage: rollgrad export RUN [--flags]

Writes the policy in a run's folder as an ONNX file, from raw observations to the most likely
actions. Its normaliser, frame stack and recurrent state are included.
"""

import pathlib
from collections.abc import Sequence

from absl import flags

from rollgrad._cli import run_flags


def define_flags(flag_values: flags.FlagValues) -> None:
    run_flags.define_source(flag_values)
    flags.DEFINE_string("out", None, "The file; RUN/policy.onnx by default.", flag_values)


def run(flag_values: flags.FlagValues, arguments: Sequence[str]) -> None:
    with run_flags.load(flag_values, arguments, n_envs=1) as saved:
        import onnx

        from rollgrad._runs import onnx_export
        from rollgrad._spaces import action_masks
        from rollgrad.trajectory_collector import Collector

        env = saved.env
        uses_masks = run_flags.uses_masks(flag_values, saved)
        collector = Collector(
            env, saved.policy, max_steps=1, learn=False, use_action_masks=uses_masks
        )
        first = collector.act(seed=0).packed
        raw_space = env.batch_core.layout.observation_space
        are_observed = action_masks.observations_hold_them(raw_space, env.action_space)
        has_masks = first.action_masks is not None and not are_observed
        path = flag_values.out or pathlib.Path(arguments[0], "policy.onnx")
        onnx_export.export_policy(saved.policy, path, env, action_masks=has_masks)
    graph = onnx.load(path).graph
    inputs, outputs = (", ".join(x.name for x in each) for each in (graph.input, graph.output))
    print(f"{path}: from {inputs} to {outputs}")
