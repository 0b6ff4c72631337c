# A library for each package; each may import only those that it depends on, directly or not.
# tests/layers_test.py holds these lists, and the imports, to the tree.
# Third-party packages come from the Python environment that Bazel runs in.

package(default_visibility = ["//visibility:public"])

licenses(["notice"])

exports_files(["LICENSE"])

# The part of _core that needs TensorFlow.
GRAPHS = [
    "rollgrad/_core/agreement.py",
    "rollgrad/_core/graph_spaces.py",
    "rollgrad/_core/graphs.py",
    "rollgrad/_core/loops.py",
    "rollgrad/_core/onnx_models.py",
    "rollgrad/_core/onnx_operations.py",
    "rollgrad/_core/recomputing.py",
    "rollgrad/_core/tensor_rows.py",
]

py_library(
    name = "core",
    srcs = glob(
        ["rollgrad/_core/**/*.py"],
        exclude = GRAPHS,
    ) + ["rollgrad/__init__.py"],
    data = ["rollgrad/py.typed"],
    imports = ["."],
)

py_library(
    name = "graphs",
    srcs = GRAPHS,
    deps = [":core"],
)

py_library(
    name = "tensorflow",
    srcs = glob(["rollgrad/_tensorflow/**/*.py"]),
    deps = [":core"],
)

py_library(
    name = "trajectory_batch_stats",
    srcs = ["rollgrad/trajectory_batch_stats.py"],
    deps = [":core"],
)

py_library(
    name = "param_utils",
    srcs = ["rollgrad/param_utils.py"],
    deps = [":core"],
)

py_library(
    name = "env_spec",
    srcs = ["rollgrad/env_spec.py"],
    deps = [":core"],
)

py_library(
    name = "batch_env",
    srcs = glob(["rollgrad/batch_env/**/*.py"]),
    deps = [":core"],
)

py_library(
    name = "wrappers",
    srcs = glob(["rollgrad/wrappers/**/*.py"]),
    deps = [":batch_env"],
)

py_library(
    name = "adapters",
    srcs = glob(["rollgrad/adapters/**/*.py"]),
    deps = [":batch_env"],
)

py_library(
    name = "rollout",
    srcs = glob(["rollgrad/_rollout/**/*.py"]),
    deps = [":batch_env"],
)

py_library(
    name = "acting",
    srcs = glob(["rollgrad/_acting/**/*.py"]),
    deps = [
        ":native_envs",
        ":policies",
    ],
)

py_library(
    name = "scoring",
    srcs = glob(["rollgrad/_scoring/**/*.py"]),
    deps = [
        ":env_spec",
        ":graphs",
        ":rollout",
    ],
)

py_library(
    name = "datasets",
    srcs = glob(["rollgrad/datasets/**/*.py"]),
    deps = [":batch_env"],
)

py_library(
    name = "video",
    srcs = glob(["rollgrad/video/**/*.py"]),
    deps = [":wrappers"],
)

py_library(
    name = "native_envs",
    srcs = glob(["rollgrad/native_envs/**/*.py"]),
    deps = [
        ":batch_env",
        ":graphs",
    ],
)

py_library(
    name = "rl_utils",
    srcs = glob(["rollgrad/rl_utils/**/*.py"]),
    deps = [":graphs"],
)

py_library(
    name = "objectives",
    srcs = glob(["rollgrad/objectives/**/*.py"]),
    deps = [":rl_utils"],
)

py_library(
    name = "policies",
    srcs = glob(["rollgrad/policies/**/*.py"]),
    deps = [
        ":scoring",
        ":wrappers",
    ],
)

py_library(
    name = "trajectory_collector",
    srcs = glob(["rollgrad/trajectory_collector/**/*.py"]),
    deps = [
        ":acting",
    ],
)

py_library(
    name = "evaluation",
    srcs = glob(["rollgrad/evaluation/**/*.py"]),
    deps = [":trajectory_collector"],
)

py_library(
    name = "landscapes",
    srcs = glob(["rollgrad/landscapes/**/*.py"]),
    deps = [
        ":param_utils",
        ":trajectory_collector",
    ],
)

py_library(
    name = "learners",
    srcs = glob(["rollgrad/learners/**/*.py"]),
    deps = [
        ":objectives",
        ":param_utils",
        ":tensorflow",
        ":trajectory_collector",
    ],
)

py_library(
    name = "gradient_checks",
    srcs = glob(["rollgrad/gradient_checks/**/*.py"]),
    deps = [
        ":learners",
        ":param_utils",
    ],
)

py_library(
    name = "testing",
    srcs = glob(["rollgrad/testing/**/*.py"]),
    deps = [":gradient_checks"],
)

py_library(
    name = "training",
    srcs = glob(["rollgrad/training/**/*.py"]),
    deps = [
        ":evaluation",
        ":learners",
    ],
)

py_library(
    name = "studies",
    srcs = glob(["rollgrad/studies/**/*.py"]),
    deps = [":training"],
)

py_library(
    name = "cli",
    srcs = glob(["rollgrad/_cli/**/*.py"]) + ["rollgrad/__main__.py"],
    deps = [
        ":gradient_checks",
        ":landscapes",
        ":studies",
        ":video",
    ],
)

py_test(
    name = "all_tests",
    size = "enormous",
    srcs = glob(["tests/**/*.py"]),
    data = glob([
        "benchmarks/**/*.py",
        "docs/**",
        "examples/*.ipynb",
        "examples/*.py",
        "scripts/*",
        "tests/data/**",
    ]) + [
        "BUILD",
        "README.md",
        "pyproject.toml",
    ],
    legacy_create_init = False,
    main = "tests/__main__.py",
    tags = ["local"],  # The tests start processes, in the caller's Python environment.
    deps = [
        ":adapters",
        ":cli",
        ":datasets",
        ":testing",
        ":trajectory_batch_stats",
    ],
)
