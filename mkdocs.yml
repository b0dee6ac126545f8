site_name: jaxmf
strict: true
use_directory_urls: false # so that site/index.html opens without a server
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
watch: [jaxmf, notebooks]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - conventions.md
  - pitfalls.md
  - Inference:
      - models.md
      - potts.md
      - solving.md
      - methods.md
      - support.md
      - sampling.md
      - ground_states.md
      - dynamics.md
      - transformations.md
      - scaling.md
      - replica.md
  - Learning:
      - learning.md
      - studies.md
      - sequences.md
      - hidden.md
      - ica.md
  - Notebooks:
      - notebooks/1_mean_field_to_tap.md
      - notebooks/2_susceptibilities_and_ensembles.md
      - notebooks/3_boltzmann_machines.md
      - notebooks/4_hopfield.md
      - notebooks/5_mean_field_layer.md
      - notebooks/6_spin_glass.md
      - notebooks/7_two_studies.md
      - notebooks/8_contacts.md
      - notebooks/9_dynamics.md
  - Reference:
      - files.md
      - commands.md
      - reference.md
      - benchmarks.md
      - architecture.md
