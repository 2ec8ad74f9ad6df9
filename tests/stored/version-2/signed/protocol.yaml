# Written by segeval. Once edited, it is yours and is not replaced.
preset: default
ignore_label: null
include_background: false
metrics: [dice, shift_superior, signed_assd]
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
  apl_axis: null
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
  kind: labels
  channels: argmax
  threshold: 0.5
  sweep: []
  calibration_bins: 15
  soft_dice_smoothing: 0.00001
postprocess:
  smooth_mm: 0.0
  close_mm: 0.0
  fill_holes: false
  min_volume_mm3: 0.0
  keep_largest: null
  connectivity: 26
prior_processing: null
empty:
  reference: spurious
  skip_metrics: []
  both: skip
  penalty_mm: diagonal
aggregate:
  pooling: voxels
  trim_percentile: 99.0
  bootstrap_draws: 2000
  seed: 0
  lesion_sizes_ml: [0.01, 0.1, 1.0, 10.0]
  subgroups: []
  bins: {}
geometry:
  spacing: header
  mismatch: error
gates: []
comparison:
  metrics: []
  family: all
  alpha: 0.05
ranking:
  priority: []
  weights: {}
  scheme: null
  subgroup: null
  ties: []
report:
  kinds: {}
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
