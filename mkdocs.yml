site_name: rollgrad
theme:
  name: material
  font: false
markdown_extensions:
  - pymdownx.superfences
  - tables
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_source: false
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - concepts.md
  - How to:
      - how-to/policies.md
      - how-to/own-policies.md
      - how-to/check-gradients.md
      - how-to/training.md
      - how-to/own-algorithms.md
      - how-to/groups-and-rewards.md
      - how-to/pathwise.md
      - how-to/evaluation.md
      - how-to/saved-policies.md
      - how-to/warm-starts.md
      - how-to/studies.md
      - how-to/wrappers.md
      - how-to/datasets-and-video.md
      - how-to/multi-agent.md
      - how-to/other-trainers.md
      - scaling.md
  - Measurements:
      - performance.md
      - estimators.md
      - learning-curves.md
      - two-studies.md
  - migrating.md
  - limits.md
  - formats.md
  - architecture.md
  - Reference:
      - reference/adapters.md
      - reference/batch_env.md
      - reference/datasets.md
      - reference/env_spec.md
      - reference/evaluation.md
      - reference/gradient_checks.md
      - reference/landscapes.md
      - reference/learners.md
      - reference/native_envs.md
      - reference/objectives.md
      - reference/param_utils.md
      - reference/policies.md
      - reference/rl_utils.md
      - reference/studies.md
      - reference/testing.md
      - reference/training.md
      - reference/trajectory_batch_stats.md
      - reference/trajectory_collector.md
      - reference/video.md
      - reference/wrappers.md
