# A library for each package; each may import only those that it depends on, directly or not.
# tests/layers_test.py holds these lists, and the imports, to the tree.
# Third-party packages come from the Python environment that Bazel runs in.

package(default_visibility = ["//visibility:public"])

licenses(["notice"])

exports_files(["LICENSE"])

py_library(
    name = "support",
    srcs = glob(["rollgrad/_support/**/*.py"]) + ["rollgrad/__init__.py"],
    data = ["rollgrad/py.typed"],
    imports = ["."],
)

py_library(
    name = "files",
    srcs = glob(["rollgrad/_files/**/*.py"]),
    deps = [":support"],
)

py_library(
    name = "reports",
    srcs = glob(["rollgrad/_reports/**/*.py"]),
    deps = [":files"],
)

py_library(
    name = "tensorflow",
    srcs = glob(["rollgrad/_tensorflow/**/*.py"]),
    deps = [":support"],
)

py_library(
    name = "spaces",
    srcs = glob(["rollgrad/_spaces/**/*.py"]),
    deps = [":support"],
)

py_library(
    name = "records",
    srcs = glob(["rollgrad/_records/**/*.py"]),
    deps = [":tensorflow"],
)

py_library(
    name = "onnx",
    srcs = glob(["rollgrad/_onnx/**/*.py"]),
    deps = [":tensorflow"],
)

py_library(
    name = "batches",
    srcs = glob(["rollgrad/_batches/**/*.py"]),
    deps = [
        ":files",
        ":spaces",
    ],
)

py_library(
    name = "workers",
    srcs = glob(["rollgrad/_workers/**/*.py"]),
    deps = [
        ":batches",
        ":records",
    ],
)

py_library(
    name = "wrappers",
    srcs = glob(["rollgrad/wrappers/**/*.py"]),
    deps = [":batches"],
)

py_library(
    name = "native_envs",
    srcs = glob(["rollgrad/native_envs/**/*.py"]),
    deps = [
        ":batches",
        ":records",
    ],
)

py_library(
    name = "batch_env",
    srcs = glob(["rollgrad/batch_env/**/*.py"]),
    deps = [
        ":native_envs",
        ":workers",
        ":wrappers",
    ],
)

py_library(
    name = "adapters",
    srcs = glob(["rollgrad/adapters/**/*.py"]),
    deps = [":batch_env"],
)

py_library(
    name = "env_spec",
    srcs = ["rollgrad/env_spec.py"],
    deps = [":batches"],
)

py_library(
    name = "param_utils",
    srcs = ["rollgrad/param_utils.py"],
    deps = [":support"],
)

py_library(
    name = "trajectory_batch_stats",
    srcs = ["rollgrad/trajectory_batch_stats.py"],
    deps = [":records"],
)

py_library(
    name = "rl_utils",
    srcs = glob(["rollgrad/rl_utils/**/*.py"]),
    deps = [":records"],
)

py_library(
    name = "objectives",
    srcs = glob(["rollgrad/objectives/**/*.py"]),
    deps = [":rl_utils"],
)

py_library(
    name = "distributions",
    srcs = glob(["rollgrad/_distributions/**/*.py"]),
    deps = [
        ":spaces",
        ":tensorflow",
    ],
)

py_library(
    name = "tracing",
    srcs = glob(["rollgrad/_tracing/**/*.py"]),
    deps = [
        ":distributions",
        ":env_spec",
        ":records",
    ],
)

py_library(
    name = "agents",
    srcs = glob(["rollgrad/_agents/**/*.py"]),
    deps = [
        ":batch_env",
        ":tracing",
    ],
)

py_library(
    name = "policies",
    srcs = glob(["rollgrad/policies/**/*.py"]),
    deps = [":agents"],
)

py_library(
    name = "acting",
    srcs = glob(["rollgrad/_acting/**/*.py"]),
    deps = [
        ":batch_env",
        ":onnx",
        ":tracing",
    ],
)

py_library(
    name = "scoring",
    srcs = glob(["rollgrad/_scoring/**/*.py"]),
    deps = [":acting"],
)

py_library(
    name = "trajectory_collector",
    srcs = glob(["rollgrad/trajectory_collector/**/*.py"]),
    deps = [
        ":policies",
        ":scoring",
    ],
)

py_library(
    name = "datasets",
    srcs = glob(["rollgrad/datasets/**/*.py"]),
    deps = [":trajectory_collector"],
)

py_library(
    name = "video",
    srcs = glob(["rollgrad/video/**/*.py"]),
    deps = [":trajectory_collector"],
)

py_library(
    name = "evaluation",
    srcs = glob(["rollgrad/evaluation/**/*.py"]),
    deps = [
        ":reports",
        ":trajectory_collector",
    ],
)

py_library(
    name = "learners",
    srcs = glob(["rollgrad/learners/**/*.py"]),
    deps = [
        ":objectives",
        ":param_utils",
        ":trajectory_collector",
    ],
)

py_library(
    name = "gradient_checks",
    srcs = glob(["rollgrad/gradient_checks/**/*.py"]),
    deps = [
        ":learners",
        ":reports",
    ],
)

py_library(
    name = "testing",
    srcs = glob(["rollgrad/testing/**/*.py"]),
    deps = [":gradient_checks"],
)

py_library(
    name = "runs",
    srcs = glob(["rollgrad/_runs/**/*.py"]),
    deps = [
        ":learners",
        ":reports",
    ],
)

py_library(
    name = "exports",
    srcs = glob(["rollgrad/_exports/**/*.py"]),
    deps = [":runs"],
)

py_library(
    name = "landscapes",
    srcs = glob(["rollgrad/landscapes/**/*.py"]),
    deps = [":runs"],
)

py_library(
    name = "studies",
    srcs = glob(["rollgrad/studies/**/*.py"]),
    deps = [":runs"],
)

py_library(
    name = "training",
    srcs = glob(["rollgrad/training/**/*.py"]),
    deps = [
        ":evaluation",
        ":exports",
        ":studies",
    ],
)

py_library(
    name = "cli",
    srcs = glob(["rollgrad/_cli/**/*.py"]) + ["rollgrad/__main__.py"],
    deps = [
        ":gradient_checks",
        ":landscapes",
        ":training",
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
