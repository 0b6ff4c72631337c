"""The batch of environments, its factory and its adapters. No TensorFlow."""
