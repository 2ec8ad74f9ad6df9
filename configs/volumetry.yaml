# Volumes as the endpoint, as in liver surgery planning or tumour response. Both volumes are always
# in cases.csv, in millilitres. Change the labels to your own.
structures:
  liver: [1, 2]            # the organ with its tumours
  tumour: 2

# Equal volumes can lie in different places, so keep dice beside rve. Precision below recall means
# over-segmentation. With no distance metric, no surface is computed.
metrics: [rve, dice, precision, recall]
