import io
import pathlib
import struct
import zipfile

import numpy as np
from absl.testing import absltest

from rollgrad._files import array_files


class ArrayFilesTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.path = pathlib.Path(self.create_tempdir(), "state.npz")
        array_files.write(self.path, "checkpoint", 1, {"a/0": np.arange(3)})

    def assert_refused(self, cause):
        with self.assertRaisesRegex(ValueError, f"state.npz.*{cause}"):
            array_files.read(self.path, "checkpoint", 1)

    def test_a_later_release_reads_it(self):
        self.assertEqual(array_files.read(self.path, "checkpoint", 2)["a/0"].tolist(), [0, 1, 2])

    def test_a_file_cut_anywhere_is_refused(self):
        whole = self.path.read_bytes()
        for size in range(0, len(whole), 7):
            self.path.write_bytes(whole[:size])
            self.assert_refused("cut short")

    def test_foreign_archives_are_refused(self):
        np.savez(self.path, weights=np.ones(3))
        self.assert_refused("not a rollgrad checkpoint")
        array_files.write(self.path, "statistics", 1, {})
        self.assert_refused("not a rollgrad checkpoint")

    def test_a_newer_version_is_refused(self):
        array_files.write(self.path, "checkpoint", 2, {})
        self.assert_refused("version 2.*Upgrade")

    def test_nothing_is_pickled(self):
        with self.assertRaisesRegex(ValueError, "cannot hold things"):
            array_files.write(self.path, "checkpoint", 1, {"things": np.array([{"a": 1}])})
        self.assertIn("a/0", array_files.read(self.path, "checkpoint", 1))

    def test_nothing_is_unpickled(self):
        np.savez(self.path, things=np.array([{"a": 1}]))
        self.assert_refused("allow_pickle=False")

    def test_an_archive_that_claims_too_much_is_refused(self):
        content = bytearray(self.path.read_bytes())
        for entry in (content.index(b"PK\x01\x02"), content.rindex(b"PK\x01\x02")):
            struct.pack_into("<I", content, entry + 24, 3 * 2**30)  # Its unpacked size.
        self.path.write_bytes(content)
        self.assert_refused("claims to hold 6,4.*limit is 4,294,967,296")

    def test_an_array_that_claims_too_much_is_refused(self):
        header = io.BytesIO()
        description = {"descr": "<f8", "fortran_order": False, "shape": (10**12,)}
        np.lib.format.write_array_header_1_0(header, description)
        with zipfile.ZipFile(self.path, "a") as archive:
            archive.writestr("huge.npy", header.getvalue())
        self.assert_refused("claims the shape")
