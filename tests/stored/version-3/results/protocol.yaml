# Written by segeval. Once edited, it is yours and is not replaced.
preset: default
structures:
  organ:
    reference: [1, 2]
    prediction: [1]
    tolerance_mm: 1.0
  spot:
    reference: [3]
    prediction: [3]
    postprocess:
      smooth_mm: 0.0
      close_mm: 0.0
      fill_holes: false
      min_volume_mm3: 0.0
      keep_largest: 1
      connectivity: 26
ignore_label: 255
include_background: false
metrics: [dice, hd95, nsd, lesion_f1, volume_bias_ml]
surface:
  method: voxel
  connectivity: 6
  image_edge: closed
  band_depth_mm: 2.0
  single_slice: 2d
  percentile_rule: max
  percentile_rank: linear
  tolerance_mm: 2.0
  tolerance_slack: 0.000001
  nsd_rule: pooled
  nsd_method: null
  boundary_width: 2.0
  boundary_width_unit: mm
  slice_axis: null
  apl_axis: 2
  one_sided_slices: penalty
  sample_points: null
  sample_seed: 0
lesions:
  instances: components
  connectivity: 26
  connectivity_2d: null
  matching: iou
  threshold: 0.1
  assignment: greedy
  duplicates: count
  dilation: 0
  group_prediction: false
  joined_by: []
  min_volume_mm3: 0.0
  erase_voxels: 0
extent: whole
extent_axis: null
region: null
cases: {}
reference: {}
prediction:
  kind: probabilities
  channels: argmax
  threshold: 0.5
  sweep: [0.3]
  calibration_bins: 15
  soft_dice_smoothing: 0.00001
postprocess:
  smooth_mm: 0.0
  close_mm: 0.0
  fill_holes: false
  min_volume_mm3: 1.0
  keep_largest: null
  connectivity: 26
prior_processing: None at all.
empty:
  reference: spurious
  skip_metrics: []
  both: skip
  penalty_mm: 100.0
aggregate:
  pooling: voxels
  trim_percentile: 99.0
  bootstrap_draws: 100
  seed: 0
  lesion_sizes_ml: [0.01, 0.1, 1.0, 10.0]
  subgroups: [site]
  bins: {}
geometry:
  spacing: header
  mismatch: error
accept_findings: [inverted]
gates:
- metric: dice
  structure: organ
  statistic: max
  min: 0.9
comparison:
  metrics: [dice]
  family: metric
  alpha: 0.05
ranking:
  priority: [dice, hd95]
  weights: {}
  scheme: null
  subgroup: null
  ties: []
report:
  kinds:
    spot: small
  min_dice:
    large: 0.9
    medium: 0.8
    small: 0.65
    thin: 0.55
  max_hd95_mm:
    large: 10.0
    medium: 6.0
    small: 5.0
    thin: 4.0
  max_volume_error: 0.1
