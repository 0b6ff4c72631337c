"""A vector environment's infos, read as one dict for each slot."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class VectorInfos(Sequence[dict[str, Any]]):
    """A vector environment's infos by slot. A slot's dict is built only when asked for.

    Args:
        infos: A dict of arrays, or the list that `DictInfoToList` makes of one.
        rows: Which of the vector environment's members to give.
    """

    def __init__(self, infos: Any, rows: np.ndarray) -> None:
        self._infos, self._rows = infos, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        info = row_of(self._infos, self._rows[index])
        info.pop("final_obs", None)
        # In same-step mode, what stands beside this describes the next episode's reset.
        return info.get("final_info", info)

    def may_have(self, key: str) -> bool:
        return not isinstance(self._infos, dict) or bool({key, "final_info"} & self._infos.keys())


def any_has(infos: Sequence[dict[str, Any]], key: str) -> bool:
    is_possible = not isinstance(infos, VectorInfos) or infos.may_have(key)
    return is_possible and any(key in info for info in infos)


def row_of(infos: Any, row: int) -> dict[str, Any]:
    """Returns a new dict with all that the vector environment says of one member."""
    if not isinstance(infos, dict):
        return dict(infos[row] or {}) if infos else {}
    found = {}
    is_flag = {f"_{key}" for key in infos}
    for key, values in infos.items():
        if key not in is_flag and (f"_{key}" not in infos or infos[f"_{key}"][row]):
            if isinstance(values, dict):
                found[key] = row_of(values, row)
            else:
                found[key] = values[row] if np.ndim(values) else values
    return found
