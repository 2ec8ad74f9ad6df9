# Lesion detection, as for metastases or multiple sclerosis. Whole-volume Dice is ruled by the
# largest lesion; these metrics count each lesion once. The run also writes lesions.csv.
structures:
  lesion: '*'              # every label, whatever its grade

metrics: [lesion_f1, lesion_recall, lesion_precision, lesion_fp, lesion_dice, dice]

lesions:
  connectivity: 26
  matching: iou            # one to one, so that one large blob cannot find every lesion
  threshold: 0.1
  min_volume_mm3: 3        # reference lesions this small neither count nor make false positives

aggregate:
  lesion_sizes_ml: [0.01, 0.1, 1, 10]

# For probability maps:
# prediction: {kind: probabilities, threshold: 0.5, sweep: [0.1, 0.3, 0.5, 0.7, 0.9]}

# Post-processing here is reported beside the raw scores, with the true lesions that it removed.
# postprocess: {min_volume_mm3: 10}

# prior_processing: Largest-component filter inside the inference container.
