"""Several policies in one world, or agents that wait, on the one Python executor.

That executor sees a world whose slots all step at each tick. A `Casting` stage sends each slot
through the wrappers of its policy, a *member* of the team, and says whose turn it is. A `TeamActor`
lets each member act for its own slots. The record of all ticks is then divided into one for each
member, which holds only its turns.
"""
