"""Builds the group that fits a list of environments, in the process that calls it."""

from collections.abc import Sequence
from typing import Any

from rollgrad._batches.backends import multi_agent, serial
from rollgrad._batches.backends.protocol import Backend


def make_group(sources: Sequence[Any], first_index: int = 0) -> Backend:
    """Returns a group of environments or factories, which begins at slot `first_index`."""
    envs = serial.build_all(sources, first_index)
    try:
        if any(map(multi_agent.is_multi_agent, envs)):
            return multi_agent.WorldGroup(envs, first_index)
        return serial.SerialGroup(envs, first_index)
    except BaseException:
        serial.close_built(envs, sources)
        raise
