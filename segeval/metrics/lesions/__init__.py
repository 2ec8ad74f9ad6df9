"""Lesion-wise scoring: splitting masks into lesions, matching them and measuring the matches."""
