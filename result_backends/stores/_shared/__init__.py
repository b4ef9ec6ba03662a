"""Code that several stores use."""
