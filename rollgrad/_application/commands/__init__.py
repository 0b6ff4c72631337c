"""The sub-commands: each has `define_flags(flag_values)` and `run(flag_values, arguments)`.

A command imports TensorFlow only inside `run`, so that `--help` is quick.
"""
