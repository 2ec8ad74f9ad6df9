# A protocol of format version 3, with every section.
preset: default
structures:
  organ: {reference: [1, 2], prediction: [1], tolerance_mm: 1.0}
  spot: {reference: 3, postprocess: {keep_largest: 1}}
ignore_label: 255
metrics: [dice, hd95, nsd, lesion_f1, volume_bias_ml]
surface: {method: voxel, percentile_rule: max, tolerance_mm: 2.0, apl_axis: 2}
lesions: {matching: iou, threshold: 0.1}
prediction: {kind: probabilities, sweep: [0.3]}
postprocess: {min_volume_mm3: 1}
prior_processing: None at all.
empty: {both: skip, penalty_mm: 100}
aggregate: {trim_percentile: 99, bootstrap_draws: 100, subgroups: [site]}
geometry: {spacing: header, mismatch: error}
accept_findings: [inverted]
gates:
  - {metric: dice, structure: organ, statistic: max, min: 0.9}
comparison: {metrics: [dice], family: metric}
ranking: {priority: [dice, hd95]}
report: {kinds: {spot: small}}
