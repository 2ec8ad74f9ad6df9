# A starting point for any data set. Every key shows its default, so delete what you don't change.
preset: default

# Omit `structures` to score every label that the files hold, named by its number.
# structures:
#   liver: 1
#   whole_tumour: [1, 2, 4]                      # a union of labels
#   enhancing: {reference: 4, prediction: 3}     # the sides number it differently

# ignore_label: 255        # reference voxels that nobody annotated

metrics: [dice, iou, precision, recall, rve, hd, hd95, assd, nsd]

surface:
  method: voxel
  percentile_rule: max     # `pooled` gives MedPy's HD95, which can hide a small false island
  tolerance_mm: 2.0        # for nsd

empty:
  both: skip               # a structure on neither side stays out of the means
  penalty_mm: diagonal     # the distance of a missed or spurious structure

aggregate:
  trim_percentile: 99

geometry:
  spacing: header
  mismatch: error
