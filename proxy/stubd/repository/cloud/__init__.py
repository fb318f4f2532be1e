"""Model repositories in object stores, served from local copies."""
