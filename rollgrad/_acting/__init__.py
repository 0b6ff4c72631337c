"""Running episodes: `unroll`, its two executors, and the actor that chooses their actions."""
