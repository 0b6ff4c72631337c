"""Environments that keep a MuJoCo model without being Gymnasium's MuJoCo environments."""

import gymnasium as gym


class HoldsABody(gym.Env):
    def __init__(self):
        options = {"render_mode": "rgb_array", "width": 64, "height": 64}
        self.body = gym.make("InvertedPendulum-v5", **options).unwrapped
        self.observation_space, self.action_space = (
            self.body.observation_space,
            self.body.action_space,
        )
        self.reset, self.close = self.body.reset, self.body.close

    def step(self, action):
        return self.body.step(0 * action)

    def render(self):
        return self.body.render()


class DrawsItself(HoldsABody):
    def render(self):
        import mujoco

        with mujoco.Renderer(self.body.model, 64, 64) as renderer:
            renderer.update_scene(self.body.data)
            return renderer.render()
