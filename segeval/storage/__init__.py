"""Result files, output directories and format migrations."""
