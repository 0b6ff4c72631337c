"""Acting with TensorFlow policies, and scoring episodes under the tape."""
