# The protocol of `make demo`. make_sample_data.py writes the synthetic cases beside it.
structures:
  liver: [1, 5]          # with its tumours
  spleen: 2
  kidney_right: 3
  kidney_left: 4
  tumour: {reference: 5, tolerance_mm: 3}
surface:
  tolerance_mm: 5
gates:
  - {metric: dice, structure: liver, min: 0.9}
report:
  kinds: {spleen: medium, tumour: small}
