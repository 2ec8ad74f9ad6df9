"""Analysis of results: explanations, comparisons, rankings, inter-rater agreement and gates."""
