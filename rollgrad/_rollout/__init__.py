"""The rollout loop, the NumPy actor and what is made of episodes. No TensorFlow."""
