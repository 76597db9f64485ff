site_name: carpool
site_description: Request batching, resilience pipelines and self-sizing data migrations

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
            docstring_options:
              # Methods that share their arguments describe them once.
              warn_missing_types: false
              warn_unknown_params: false

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - Home:
      - index.md
      - comparison.md
      - benchmarks.md
      - faults.md
      - architecture.md
  - Tutorials:
      - tutorials/batching.md
      - tutorials/pipelines.md
      - tutorials/migrations.md
  - Guides:
      - Batching:
          - guides/bulk-functions.md
          - guides/graphql.md
          - guides/model-server.md
          - guides/writes.md
          - guides/threads.md
          - guides/sizing.md
      - Pipelines:
          - guides/http-client.md
          - guides/deadlines.md
          - guides/overload.md
          - guides/caching.md
          - guides/streams.md
          - guides/observability.md
          - guides/testing-pipelines.md
          - guides/own-strategy.md
      - Migrations:
          - guides/column-backfill.md
          - guides/row-functions.md
          - guides/undo.md
          - guides/bulk-migrations.md
          - guides/embeddings.md
          - guides/bad-rows.md
          - guides/long-runs.md
          - guides/steps.md
      - Frameworks and databases:
          - guides/models.md
          - guides/django.md
          - guides/alembic.md
          - guides/postgresql.md
          - guides/mysql.md
          - guides/sqlite.md
          - guides/mongodb.md
          - guides/convex.md
  - Reference:
      - reference/batching.md
      - reference/loaders.md
      - reference/resilience.md
      - reference/migrations.md
      - reference/contrib.md
      - reference/testing.md
      - reference/command-line.md
      - reference/urls.md
      - reference/values.md
      - reference/guarantees.md
      - reference/stored-state.md
