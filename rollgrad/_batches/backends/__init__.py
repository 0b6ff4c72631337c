"""Where environments run: this process, workers, Ray or another library. No TensorFlow."""
