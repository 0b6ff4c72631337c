"""The `rollgrad` command: its sub-commands, and what they share.

Each sub-command has `define_flags(flag_values)` and `run(flag_values, arguments)`. It imports
TensorFlow only inside `run`, so that `--help` is quick. One that trains also has
`own_learners(flag_values)`, whose fields become flags beside those of the built-in learners.
"""
