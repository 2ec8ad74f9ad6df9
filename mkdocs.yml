site_name: segeval
theme: {name: readthedocs, highlightjs: false}
strict: true
exclude_docs: "*.py\n__pycache__/"
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
nav:
  - index.md
  - tutorial.md
  - How to: [nnunet.md, improving.md, audit.md, gates.md, pipelines.md, clinic.md, challenges.md, training.md, own-metrics.md, other-tools.md, large-runs.md]
  - Concepts: [coordinates.md, empty-rows.md, lesions.md, probabilities.md, error-types.md, tuning.md, comparing.md, raters.md]
  - Reference:
      [commands.md, protocol.md, metrics.md, findings.md, python.md, python-reference.md, inputs.md, formats.md, results.md, report.md, viewer.md]
  - Project: [benchmarks.md, architecture.md]
