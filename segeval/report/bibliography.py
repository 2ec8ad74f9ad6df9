"""The works that methods paragraphs can cite."""

from segeval.report.citations import Work

_CVPR = "IEEE/CVF Conference on Computer Vision and Pattern Recognition"

BLAND_ALTMAN = Work(
    "Bland, J. M. and Altman, D. G.",
    1986,
    "Statistical methods for assessing agreement between two methods of clinical measurement",
    "The Lancet",
    "327",
    "307–310",
    "10.1016/S0140-6736(86)90837-8",
)
BRIER = Work(
    "Brier, G. W.",
    1950,
    "Verification of forecasts expressed in terms of probability",
    "Monthly Weather Review",
    "78",
    "1–3",
)
CHENG = Work(
    "Cheng, B. and Girshick, R. and Dollár, P. and Berg, A. C. and Kirillov, A.",
    2021,
    "Boundary IoU: Improving object-centric image segmentation evaluation",
    _CVPR,
    pages="15334–15342",
    entry_type="inproceedings",
)
COHEN = Work(
    "Cohen, J.",
    1960,
    "A coefficient of agreement for nominal scales",
    "Educational and Psychological Measurement",
    "20",
    "37–46",
    "10.1177/001316446002000104",
)
DICE = Work(
    "Dice, L. R.",
    1945,
    "Measures of the amount of ecologic association between species",
    "Ecology",
    "26",
    "297–302",
    "10.2307/1932409",
)
EFRON_TIBSHIRANI = Work(
    "Efron, B. and Tibshirani, R. J.",
    1993,
    "An Introduction to the Bootstrap",
    "Chapman and Hall",
    entry_type="book",
)
GUO = Work(
    "Guo, C. and Pleiss, G. and Sun, Y. and Weinberger, K. Q.",
    2017,
    "On calibration of modern neural networks",
    "International Conference on Machine Learning",
    pages="1321–1330",
    entry_type="inproceedings",
)
HODGES_LEHMANN = Work(
    "Hodges, J. L. and Lehmann, E. L.",
    1962,
    "Rank methods for combination of independent experiments in analysis of variance",
    "Annals of Mathematical Statistics",
    "33",
    "482–497",
)
HOLM = Work(
    "Holm, S.",
    1979,
    "A simple sequentially rejective multiple test procedure",
    "Scandinavian Journal of Statistics",
    "6",
    "65–70",
)
HUTTENLOCHER = Work(
    "Huttenlocher, D. P. and Klanderman, G. A. and Rucklidge, W. J.",
    1993,
    "Comparing images using the Hausdorff distance",
    "IEEE Transactions on Pattern Analysis and Machine Intelligence",
    "15",
    "850–863",
    "10.1109/34.232073",
)
JACCARD = Work(
    "Jaccard, P.",
    1912,
    "The distribution of the flora in the alpine zone",
    "New Phytologist",
    "11",
    "37–50",
    "10.1111/j.1469-8137.1912.tb05611.x",
)
KIRILLOV = Work(
    "Kirillov, A. and He, K. and Girshick, R. and Rother, C. and Dollár, P.",
    2019,
    "Panoptic segmentation",
    _CVPR,
    pages="9404–9413",
    entry_type="inproceedings",
)
MAIER_HEIN = Work(
    "Maier-Hein, L. and Reinke, A. and Godau, P. and others",
    2024,
    "Metrics reloaded: recommendations for image analysis validation",
    "Nature Methods",
    "21",
    "195–212",
    "10.1038/s41592-023-02151-z",
)
MATTHEWS = Work(
    "Matthews, B. W.",
    1975,
    "Comparison of the predicted and observed secondary structure of T4 phage lysozyme",
    "Biochimica et Biophysica Acta",
    "405",
    "442–451",
    "10.1016/0005-2795(75)90109-9",
)
NIKOLOV = Work(
    "Nikolov, S. and Blackwell, S. and Zverovitch, A. and others",
    2021,
    "Clinically applicable segmentation of head and neck anatomy for radiotherapy: "
    "deep learning algorithm development and validation study",
    "Journal of Medical Internet Research",
    "23",
    "e26151",
    "10.2196/26151",
)
CLDICE = Work(
    "Shit, S. and Paetzold, J. C. and Sekuboyina, A. and others",
    2021,
    "clDice – a novel topology-preserving loss function for tubular structure segmentation",
    _CVPR,
    pages="16560–16569",
    entry_type="inproceedings",
)
SHROUT_FLEISS = Work(
    "Shrout, P. E. and Fleiss, J. L.",
    1979,
    "Intraclass correlations: uses in assessing rater reliability",
    "Psychological Bulletin",
    "86",
    "420–428",
    "10.1037/0033-2909.86.2.420",
)
WARFIELD = Work(
    "Warfield, S. K. and Zou, K. H. and Wells, W. M.",
    2004,
    "Simultaneous truth and performance level estimation (STAPLE): "
    "an algorithm for the validation of image segmentation",
    "IEEE Transactions on Medical Imaging",
    "23",
    "903–921",
    "10.1109/TMI.2004.828354",
)
WIESENFARTH = Work(
    "Wiesenfarth, M. and Reinke, A. and Landman, B. A. and others",
    2021,
    "Methods and open-source toolkit for analyzing and visualizing challenge results",
    "Scientific Reports",
    "11",
    "2369",
    "10.1038/s41598-021-82017-6",
)
WILCOXON = Work(
    "Wilcoxon, F.",
    1945,
    "Individual comparisons by ranking methods",
    "Biometrics Bulletin",
    "1",
    "80–83",
    "10.2307/3001968",
)
