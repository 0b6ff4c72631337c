"""Writes what a run has done into its folder."""

import io
import os
import pathlib
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rollgrad._files import array_files
from rollgrad._runs import metrics_file, run_folder, study_folder
from rollgrad._runs.checkpoints import Checkpoint
from rollgrad._runs.run_history import Row
from rollgrad.batch_env import BatchEnv
from rollgrad.studies import curves, run_logs
from rollgrad.training._policy_writer import PolicyWriter, write_bytes
from rollgrad.wrappers import EpisodeMonitor

# evaluations.npz cannot be added to. Waiting until it lags by this share keeps its cost flat.
_LAG_OF_EVALUATIONS = 1 / 256


class RunWriter:
    """Keeps a run's files. The checkpoint is the truth: `agree` writes the others from it."""

    def __init__(
        self,
        claim: run_folder.Claim,
        env: BatchEnv,
        policies: Sequence[PolicyWriter],
    ) -> None:
        self._claim, self._env, self._policies = claim, env, policies
        # While it is open, no other folder can get its number, not even if it is deleted.
        self._handle = os.open(claim.home, os.O_RDONLY) if os.name == "posix" else None
        settings = claim.folder / run_folder.SETTINGS
        self._settings = settings.read_bytes() if settings.exists() else None
        self._summaries: Any = None
        self._n_summarized: int | None = None
        self._n_evaluations = self._last_row_start = 0
        self._columns: list[str] = []
        self._first_folder = claim.folder
        self._lead_monitors(claim.home, claim.folder)

    def close(self) -> None:
        self._lead_monitors(self._first_folder, self._claim.home)
        self._close_summaries()
        if self._handle is not None:
            os.close(self._handle)

    def finish(self, checkpoint: Checkpoint) -> None:
        """Writes all files, and marks the run as one that came to a good end."""
        self.check_in_place()
        self.agree(checkpoint)
        study_folder.RunOutcome(study_folder.FINISHED).write(self._folder, study_folder.STATUS)

    @property
    def is_in_place(self) -> bool:
        """Whether the path still leads to the folder that the run began in."""
        home = self._claim.home
        if not home.is_dir():
            return False
        return self._handle is None or os.path.samestat(os.fstat(self._handle), home.stat())

    @property
    def is_waiting(self) -> bool:
        """Whether the run that this one replaces is still there."""
        return self._claim.is_waiting

    def replace_old_run(self) -> None:
        """Moves this run into the place of the one that it overwrites. `agree` must follow."""
        self._close_summaries()
        # The monitors come last, since they read the files that they find.
        if self.is_waiting:
            self._claim.replace_old_run()
        self._lead_monitors(self._first_folder, self._claim.home)

    def start_anew(self) -> None:
        """Makes way for a whole copy of the run, where its folder was."""
        if (self._folder / run_folder.CHECKPOINT).exists():
            raise FileExistsError(f"another run's files are now in {self._folder}")
        self._folder.mkdir(parents=True, exist_ok=True)
        for path in self._folder.glob(run_folder.MONITOR_FILES):
            path.unlink()  # They hold only what was logged since the folder went.
        self._n_summarized = None

    def agree(self, checkpoint: Checkpoint, *, draw: bool = True) -> None:
        """Makes the folder that of this checkpoint, and drops whatever was written after it."""
        metrics, description = checkpoint.metrics, checkpoint.description
        study_folder.RunOutcome().write(self._folder, study_folder.STATUS)
        self._save(checkpoint)
        metrics_file.write(self._folder / run_folder.METRICS, metrics)
        self._columns = metrics_file.columns_of(metrics)
        self._write_evaluations(checkpoint.evaluations)
        bests = self._unpacked(checkpoint.best_policy)
        for each in self._policies:
            each.agree(self._folder, bests.get(each.role), len(metrics))
        if self._settings is not None:
            write_bytes(self._folder / run_folder.SETTINGS, self._settings)
        if description.options["tensorboard"] and self._n_summarized != len(metrics):
            self._restart_summaries(metrics)
        if draw and any(row["mean_return"] is not None for row in metrics):
            has_own_loss = description.dials.get("learner", {}).get("loss_fn")
            label = "own loss" if has_own_loss else description.learner
            runs = {label: self._folder / run_folder.METRICS}
            curves.plot_runs(runs, self._folder / run_folder.CURVE)
        else:
            (self._folder / run_folder.CURVE).unlink(missing_ok=True)

    def save(self, checkpoint: Checkpoint) -> None:
        """Writes the checkpoint and the policy. The live objects must be in its state."""
        self.check_in_place()
        self._save(checkpoint)

    def save_best(self) -> bytes | None:
        """Writes the live policies as the best. Returns the file's bytes, or a zip of them."""
        self.check_in_place()
        found = {each.role: each.save_best(self._folder) for each in self._policies}
        if "" in found:
            return found[""]
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            for role, content in found.items():
                archive.writestr(zipfile.ZipInfo(role), content or b"")
        return packed.getvalue()

    def _unpacked(self, best: bytes | None) -> dict[str, bytes | None]:
        if best is None or not self._policies[0].role:
            return {"": best}
        with zipfile.ZipFile(io.BytesIO(best)) as archive:
            array_files.check_size(archive)
            return {role: archive.read(role) or None for role in archive.namelist()}

    def save_snapshot(self, iteration: int) -> None:
        self.check_in_place()
        for each in self._policies:
            each.save_snapshot(self._folder, iteration)

    def log(self, metrics: Sequence[Row], evaluations: Sequence[Row]) -> None:
        """Adds the latest iteration."""
        self.check_in_place()
        if len(evaluations) > self._n_evaluations * (1 + _LAG_OF_EVALUATIONS):
            self._write_evaluations(evaluations)
        self._append_row(metrics)

    def end_row(self, metrics: Sequence[Row], *, has_grown: bool) -> None:
        """Writes the latest row again if the callbacks have added to it, and summarises it."""
        if has_grown:
            self.check_in_place()
            os.truncate(self._folder / run_folder.METRICS, self._last_row_start)
            self._append_row(metrics)
        if self._summaries is not None:
            self._n_summarized = None
            self._summarize(metrics[-1:])
            self._n_summarized = len(metrics)

    def check_in_place(self) -> None:
        if not self.is_in_place:
            raise FileNotFoundError(
                f"{self._claim.home} was moved or deleted while the run wrote to it."
            )

    @property
    def _folder(self) -> pathlib.Path:
        return self._claim.folder

    def _lead_monitors(self, old: pathlib.Path, new: pathlib.Path) -> None:
        for each in self._env.batch_wrappers if old != new else ():
            if isinstance(each, EpisodeMonitor):
                each.follow_files(old / run_folder.MONITOR, new / run_folder.MONITOR)

    def _save(self, checkpoint: Checkpoint) -> None:
        checkpoint.write(self._folder / run_folder.CHECKPOINT)
        for each in self._policies:
            each.save(self._folder)

    def _append_row(self, metrics: Sequence[Row]) -> None:
        path, row = self._folder / run_folder.METRICS, metrics[-1]
        if row.keys() - set(self._columns) or not path.exists():
            self._columns = metrics_file.columns_of(metrics)
            metrics_file.write(path, metrics[:-1], self._columns)
        self._last_row_start = path.stat().st_size
        metrics_file.append(path, dict.fromkeys(self._columns) | row)

    def _write_evaluations(self, evaluations: Sequence[Row]) -> None:
        path, self._n_evaluations = self._folder / run_folder.EVALUATIONS, len(evaluations)
        if not evaluations:
            path.unlink(missing_ok=True)
            return
        # The names are those of Stable-Baselines3's EvalCallback, whose plotting tools read them.
        names = {"timesteps": "env_steps", "results": "returns", "ep_lengths": "lengths"}
        names |= {key: key for key in evaluations[0] if key.startswith("info/")}
        if "info/is_success" in names:
            names["successes"] = "info/is_success"
        arrays = {name: _table([each[key] for each in evaluations]) for name, key in names.items()}
        array_files.write(path, "evaluations", run_logs.EVALUATIONS_VERSION, arrays)

    def _close_summaries(self) -> None:
        self._n_summarized = None
        if self._summaries is not None:
            self._summaries.close()

    def _restart_summaries(self, metrics: Sequence[Row]) -> None:
        self._close_summaries()
        for path in self._folder.glob(run_folder.EVENTS):
            path.unlink()
        self._summaries = tf.summary.create_file_writer(str(self._folder / run_folder.TENSORBOARD))
        self._summarize(metrics)
        self._n_summarized = len(metrics)

    def _summarize(self, rows: Sequence[Row]) -> None:
        with self._summaries.as_default():
            for row in rows:
                for name, value in row.items():
                    if isinstance(value, int | float) and name != "env_steps":
                        tf.summary.scalar(name, value, step=row["env_steps"])
        self._summaries.flush()


def _table(rows: Sequence[Any]) -> np.ndarray:
    """Stacks the evaluations' rows, and fills any shorter ones up with NaN."""
    width = max(map(np.size, rows))
    return np.array(
        [x if np.size(x) == width else [*x, *[np.nan] * (width - len(x))] for x in rows]
    )
