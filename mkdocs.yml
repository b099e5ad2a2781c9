site_name: ppl_bandits
site_description: Thompson sampling for any NumPyro reward model
strict: true
use_directory_urls: false  # so that the built site also opens from the disk

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

extra_css: [style.css]
hooks: [docs/_plugins.py]

markdown_extensions:
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            extensions: [docs/_plugins.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

exclude_docs: |
  *.py
  __pycache__/

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Gallery: gallery.md
  - How do I:
      - Learn from counts: how-to/counts.md
      - Use text columns: how-to/text-columns.md
      - Use a table as it comes: how-to/tables.md
      - Recommend items to users: how-to/recommendations.md
      - Follow rates that drift: how-to/drift.md
      - Model revenue that is mostly zero: how-to/revenue.md
      - Add a guardrail or a budget: how-to/guardrails.md
      - Report a lift, stop, and wait for conversions: experiments.md
      - Judge a policy from a log: logs.md
      - Act on a warning: how-to/warnings.md
      - Deploy a service: deployment.md
      - Share an agent among workers: workers.md
      - Look after its database: store.md
  - Guide:
      - Writing a model: models.md
      - Kinds of model: kinds.md
      - Kinds of decision: decisions.md
      - Your data: data.md
      - How Auto plans: plans.md
      - Choosing inference: inference.md
      - Checking the model: checking.md
      - Approximate against exact: comparison.md
      - Simulation: simulation.md
      - Large sweeps: scale.md
      - A live agent: agent.md
      - Compiled code: compiled-code.md
  - Background:
      - Glossary: glossary.md
      - When to pick another library: alternatives.md
      - Performance: performance.md
      - Accuracy: accuracy.md
      - Chapelle and Li, reproduced: chapelle-li.md
      - Linear, set, sparse and kernel bandits: agrawal.md
  - Reference:
      - Every name: reference.md
      - Fitting and checking: api/fitting.md
      - Inference methods: api/inference.md
      - Policies: api/policies.md
      - The agent: api/agent.md
      - Simulation and logs: api/simulation.md
      - pb.models: api/models.md
      - pb.envs: api/envs.md
      - pb.sets and pb.predictors: api/sets.md
      - pb.plots: api/plots.md
      - pb.extend: api/extend.md
  - Development:
      - Contributing: contributing.md
      - Architecture: architecture.md
