"""The entries of episodes' last infos, as they are reported.

Environments often give a flag such as `is_success` only when it is true. A batch's `flag_names` are
the entries that were true or false when last seen.
"""

import numpy as np

from rollgrad._records.records import EpisodeBatch


def note_flags(batch: EpisodeBatch, flag_names: set[str]) -> None:
    """Brings `flag_names` up to date with these episodes."""
    for name, values in batch.final_infos.items():
        if len(are_flags := batch.final_flags[name][~np.isnan(values)]):
            (flag_names.add if are_flags.all() else flag_names.discard)(name)


def with_flags_filled(batch: EpisodeBatch, flag_names: set[str]) -> dict[str, np.ndarray]:
    """Returns `final_infos`, with 0 where an episode has ended without a flag."""
    return {
        name: np.where(np.isnan(values) & ~batch.cut & (name in flag_names), 0.0, values)
        for name, values in batch.final_infos.items()
    }
