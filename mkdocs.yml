# The manual as a site: `make site` builds it, and `mkdocs serve` shows it. Neither needs the network.
site_name: tune
site_dir: build/site
exclude_docs: |
  site_hooks.py
  __pycache__/
hooks: [docs/site_hooks.py]
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # readers' browsers fetch nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search:
      separator: '[\s\-.=/,:()]+'  # so that "rank" finds lora.rank
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # read the source, and never import it
            docstring_section_style: list
            heading_level: 3
            inherited_members: true
            line_length: 88
            members: false
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: README.md
  - Getting started:
      - docs/quick-start.md
      - docs/python.md
      - docs/migration.md
      - docs/trl.md
      - docs/troubleshooting.md
      - docs/glossary.md
  - Training:
      - docs/data.md
      - docs/images.md
      - docs/models.md
      - docs/experts.md
      - docs/lora.md
      - docs/dpo.md
      - docs/distillation.md
      - docs/grpo.md
      - docs/rewards.md
      - docs/optimizers.md
      - docs/quantization.md
      - docs/runs.md
      - docs/sweeps.md
      - docs/checkpoints.md
      - docs/recipes.md
  - Scaling up:
      - docs/layouts.md
      - docs/memory.md
      - docs/planning.md
      - docs/verify.md
      - docs/clusters.md
      - docs/mirroring.md
      - docs/gpus.md
      - docs/performance.md
  - Using the model:
      - docs/evaluation.md
      - docs/report.md
      - docs/generation.md
      - docs/serving.md
      - docs/publishing.md
  - Reference:
      - docs/commands.md
      - docs/config.md
      - docs/reference/api.md
      - docs/limits.md
      - In detail:
          - Data: docs/reference/data.md
          - Tokenisation: docs/reference/tokenization.md
          - Images: docs/reference/images.md
          - Models: docs/reference/models.md
          - LoRA: docs/reference/lora.md
          - DPO and distillation: docs/reference/objectives.md
          - GRPO: docs/reference/grpo.md
          - Rewards and tools: docs/reference/rewards.md
          - Quantisation: docs/reference/quantization.md
          - Runs: docs/reference/runs.md
          - Checkpoints: docs/reference/checkpoints.md
          - Mirroring: docs/reference/mirroring.md
          - Recipes: docs/reference/recipes.md
          - Precision and speed: docs/reference/memory.md
          - Plans: docs/reference/planning.md
          - Verification: docs/reference/verify.md
          - Scoring: docs/reference/evaluation.md
          - Generation: docs/reference/generation.md
          - Serving: docs/reference/serving.md
          - Differences from torchtune: docs/reference/migration.md
      - CHANGELOG.md
  - Development:
      - docs/architecture.md
      - docs/reference/design.md
      - CONTRIBUTING.md
