# `mkdocs serve` shows the manual. `mkdocs build` fails on a broken link or anchor, and on a page that `nav` lacks.
site_name: omnirun
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from another site
extra_css: [site.css]
use_directory_urls: false  # so that the built site also opens from a disk
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Quickstart: index.md
  - Guides:
      - experiments.md
      - parts.md
      - hidden-states.md
      - text.md
      - speech.md
      - jobs.md
      - serving.md
      - deployment.md
      - troubleshooting.md
  - Reference:
      - python.md
      - requests.md
      - configuration.md
      - http.md
      - formats.md
      - models.md
      - performance.md
      - limits.md
  - Architecture and contributing:
      - architecture.md
      - internals.md
      - contributing.md
