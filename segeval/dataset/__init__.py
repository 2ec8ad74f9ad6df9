"""Directories to cases: discovery, pairing and manifests."""
