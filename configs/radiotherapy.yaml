# Organs at risk in the head and neck. Dose falls off within millimetres, so the boundary matters
# more than the overlap. Change the labels to your own.
#
# The tolerances are starting values. A good one is the distance within which two of your
# clinicians agree.
structures:
  brainstem: {reference: 2, tolerance_mm: 2.5}
  mandible: {reference: 5, tolerance_mm: 1.0}
  parotid_left: {reference: 6, tolerance_mm: 3.0}
  parotid_right: {reference: 7, tolerance_mm: 3.0}
  spinal_cord: {reference: 11, tolerance_mm: 3.0}
  optic_nerve_left: {reference: 18, tolerance_mm: 2.5}
  optic_nerve_right: {reference: 19, tolerance_mm: 2.5}

# hd shows the single worst point, which matters for a serial organ such as the spinal cord.
metrics: [dice, nsd, hd95, hd, masd]
