# A library for each layer; each may import only those that it depends on, directly or not.
# tests/layers_test.py holds these lists, and the imports, to the tree.
# Third-party packages come from the Python environment that Bazel runs in.

package(default_visibility = ["//visibility:public"])

licenses(["notice"])

exports_files(["LICENSE"])

py_library(
    name = "basics",
    srcs = glob(["rollgrad/_basics/**/*.py"]) + ["rollgrad/__init__.py"],
    data = ["rollgrad/py.typed"],
    imports = ["."],
)

py_library(
    name = "backends",
    srcs = glob(["rollgrad/_backends/**/*.py"]),
    deps = [":basics"],
)

py_library(
    name = "environments",
    srcs = glob([
        "rollgrad/_environments/**/*.py",
        "rollgrad/wrappers/**/*.py",
    ]) + [
        "rollgrad/adapters.py",
        "rollgrad/batch_env.py",
    ],
    deps = [":backends"],
)

py_library(
    name = "rollout",
    srcs = glob(["rollgrad/_rollout/**/*.py"]) + [
        "rollgrad/datasets.py",
        "rollgrad/trajectory_batch_stats.py",
        "rollgrad/video.py",
    ],
    deps = [":environments"],
)

py_library(
    name = "models",
    srcs = glob(["rollgrad/_models/**/*.py"]) + [
        "rollgrad/env_spec.py",
        "rollgrad/native_envs.py",
        "rollgrad/objectives.py",
        "rollgrad/param_utils.py",
        "rollgrad/policies.py",
        "rollgrad/rl_utils.py",
    ],
    deps = [":rollout"],
)

py_library(
    name = "collection",
    srcs = glob(["rollgrad/_collection/**/*.py"]) + ["rollgrad/trajectory_collector.py"],
    deps = [":models"],
)

py_library(
    name = "research",
    srcs = glob(["rollgrad/_research/**/*.py"]) + [
        "rollgrad/evaluation.py",
        "rollgrad/gradient_checks.py",
        "rollgrad/landscapes.py",
    ],
    deps = [":collection"],
)

py_library(
    name = "application",
    srcs = glob(["rollgrad/_application/**/*.py"]) + [
        "rollgrad/__main__.py",
        "rollgrad/testing.py",
        "rollgrad/training.py",
    ],
    deps = [":research"],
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
    tags = ["local"],  # The Ray tests make a network namespace of their own.
    deps = [":application"],
)
