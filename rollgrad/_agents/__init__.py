"""A policy with all that stands between it and the raw environment.

A *part* is a wrapper or a spec that changes observations, or one that changes actions. Those make
the two *sides*. Each side lists its parts from the environment outwards.

A *level* is a number of parts of one side, counted from the environment. Level 0 is the raw
environment, and the last level is what the network itself takes or gives. Behind
`FrameStack(Normalize(env))`, observations at level 1 are normalised but not yet stacked. An agent
that is given those applies only the parts beyond that level. `levels` is a pair: the level of
observations, and that of actions.

A part is *held* if it has a stage, with which the agent can apply it without the wrapper.
"""
