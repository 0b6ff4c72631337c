import pathlib

from absl.testing import parameterized

from rollgrad._runs import settings, settings_flags

DATA = pathlib.Path(__file__).parents[1] / "data"
CLEAN = "--env=CartPole-v1\n--seed=3\n--noanneal\n"


class FlagFilesTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.create_tempdir())

    def read(self, content):
        content = content.encode() if isinstance(content, str) else content
        (self.folder / "settings.flags").write_bytes(content)
        return settings_flags.read(self.folder, [])

    @parameterized.named_parameters(
        ("clean", CLEAN),
        ("bom_and_crlf", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("utf_16", CLEAN.encode("utf-16")),
        ("typed", '# mine\n\n  --ENV = "CartPole-v1"  \n--seed 3\n--anneal=False'),
    )
    def test_an_ordinary_file_reads_like_a_clean_one(self, content):
        self.assertEqual(self.read(content), {"env": "CartPole-v1", "seed": 3, "anneal": False})

    @parameterized.parameters("reinforce", "a2c", "ppo")
    def test_saved_settings_read_back_the_same(self, algorithm):
        given = {"env": "Pendulum-v1", "env_kwargs": '{"g": 9.8}', "hidden_sizes": ""}
        saved = settings.resolve({**given, "algorithm": algorithm, "learning_rate": 1 / 3})
        settings_flags.write(saved, self.folder)
        self.assertEqual(settings.resolve(settings_flags.read(self.folder, [])), saved)

    def test_a_saved_file_cut_anywhere_after_its_first_line_is_refused(self):
        whole = (DATA / "run-v1" / "settings.flags").read_text()
        for size in range(whole.index("\n"), len(whole) - 1, 23):
            with self.assertRaisesRegex(ValueError, "settings.flags is cut short"):
                self.read(whole[:size])

    def test_a_file_may_name_another_beside_it(self):
        (self.folder / "base.flags").write_text(CLEAN)
        self.assertEqual(self.read("--flagfile=base.flags\n--seed=4")["seed"], 4)

    @parameterized.named_parameters(
        ("newer", "# rollgrad settings, version 2\n--novel=1", "version 2.*Upgrade"),
        ("foreign", "iteration,env_steps\n", "line 1: expected --name=value"),
        ("binary", b"PK\x03\x04\x00", "binary"),
        ("misspelt", CLEAN + "--discont=1", "line 4.*Is it --discount"),
        ("bad_value", "--seed=three", "line 1: --seed cannot be 'three'"),
        ("no_value", "--seed", "line 1: --seed needs a value"),
        ("circular", "--flagfile=settings.flags", "name itself"),
        ("huge", "#" * (2**20 + 1), "larger than 1,048,576 bytes"),
    )
    def test_a_bad_file_is_named_with_its_cause(self, content, cause):
        with self.assertRaisesRegex(ValueError, f"settings.flags.*{cause}"):
            self.read(content)
