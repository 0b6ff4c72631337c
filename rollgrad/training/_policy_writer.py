"""Writes the files of one policy: into a run's folder, or into that of its role there."""

import pathlib

import keras

from rollgrad._agents import agent as agents
from rollgrad._files import files
from rollgrad._runs import policy_files, run_folder
from rollgrad._runs.blueprint import Blueprint
from rollgrad.batch_env import BatchEnv
from rollgrad.env_spec import EnvSpec
from rollgrad.policies import PolicyLike
from rollgrad.wrappers import Normalize


class PolicyWriter:
    """Each method takes the run's folder. A policy that is no Keras model gets no file.

    Attributes:
        role: Empty for a run without roles.
        policy: The policy.
    """

    def __init__(
        self,
        role: str,
        policy: PolicyLike,
        env: BatchEnv,
        spec: EnvSpec,
        max_steps: int | None,
        reference: bytes | None,
    ) -> None:
        self.role, self.policy, self._env, self._spec = role, policy, env, spec
        self._blueprint, self._reference = Blueprint.of(env, spec, max_steps), reference

    def save(self, run: pathlib.Path) -> None:
        folder = run_folder.of_role(run, self.role)
        self._save_policy(folder / run_folder.POLICY)
        normalizers = [each for each in self._env.batch_wrappers if isinstance(each, Normalize)]
        if normalizers:
            outermost = (policy_files.observation_normalizers(self._env) or normalizers)[0]
            outermost.save_statistics(folder / run_folder.STATISTICS)

    def save_best(self, run: pathlib.Path) -> bytes | None:
        path = run_folder.of_role(run, self.role) / run_folder.BEST_POLICY
        return path.read_bytes() if self._save_policy(path) else None

    def save_snapshot(self, run: pathlib.Path, iteration: int) -> None:
        self._save_policy(run_folder.snapshot_path(run_folder.of_role(run, self.role), iteration))

    def agree(self, run: pathlib.Path, best: bytes | None, n_iterations: int) -> None:
        """Puts back the best policy and any reference, and drops the later snapshots."""
        folder = run_folder.of_role(run, self.role)
        write_bytes(folder / run_folder.BEST_POLICY, best)
        if self._reference is not None:
            write_bytes(folder / run_folder.REFERENCE, self._reference)
        for iteration, path in (
            run_folder.find_snapshots(folder) if folder.is_dir() else {}
        ).items():
            if iteration > n_iterations:
                path.unlink()

    def _save_policy(self, path: pathlib.Path) -> bool:
        if is_keras := isinstance(self.policy, keras.Model):
            surroundings = agents.surroundings_on(self.policy, self._env, self._spec)
            self._blueprint = policy_files.write(
                self.policy, path, self._env, surroundings, self._blueprint
            )
        return is_keras


def write_bytes(path: pathlib.Path, content: bytes | None) -> None:
    """Makes the file hold this, or removes it for `None`."""
    if content is None:
        path.unlink(missing_ok=True)
    elif not path.exists() or path.read_bytes() != content:
        with files.atomic_path(path) as partial:
            partial.write_bytes(content)
