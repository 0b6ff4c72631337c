"""Saves a scripted expert's CartPole episodes, and clones it from the file alone.

python examples/behaviour_cloning.py
"""

import pathlib
import tempfile

import keras
import tensorflow as tf

from rollgrad import batch_env, datasets, env_spec, evaluation, policies


def expert(observations):
    """Pushes the cart to where the pole is falling."""
    leaning = tf.linalg.matvec(observations, [0.1, 0.5, 10.0, 2.0])
    return tf.cast(leaning > 0, tf.int32), tf.zeros_like(leaning), tf.zeros_like(leaning)


def clone(path, n_epochs):
    dataset = datasets.load(path)
    spec = env_spec.EnvSpec(dataset)
    policy = policies.make_policy(spec, hidden_sizes=(32,))
    optimizer = keras.optimizers.Adam(0.02)

    @tf.function(reduce_retracing=True)
    def learn(observations, actions):
        # CartPole's observations are their own features; spec converts those of other spaces.
        with tf.GradientTape() as tape:
            loss = -tf.reduce_mean(policy.log_prob(observations, actions))
        optimizer.apply(tape.gradient(loss, policy.trainable_variables), policy.trainable_variables)

    for rows in datasets.to_tf_data(dataset).shuffle(dataset.n_steps).batch(256).repeat(n_epochs):
        learn(rows.observations, rows.actions)
    return policy


def main(n_steps=5000, n_epochs=30, max_steps=500):
    keras.utils.set_random_seed(0)
    with batch_env.make_batch_env("CartPole-v1", 8) as env, tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "expert.npz")
        dataset = datasets.collect(env, expert, n_steps=n_steps, max_steps=max_steps, seed=0)
        datasets.save(dataset, path)
        print(f"expert: mean return {dataset.returns.mean():.0f} in {dataset}")
        policy = clone(path, n_epochs)
        result = evaluation.evaluate_policy(policy, env, 16, max_steps=max_steps, seed=1)
    print(f"clone: {result}")
    return result.mean


if __name__ == "__main__":
    main()
