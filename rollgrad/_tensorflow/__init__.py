"""Every call into a private part of TensorFlow, Keras or TensorFlow Probability."""
