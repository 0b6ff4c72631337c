"""Episodes as datasets: in memory, in a file, and in Minari."""
