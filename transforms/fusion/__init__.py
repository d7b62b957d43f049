"""Fusion, in four steps: `roots` finds the values that are computed only once, `groups` decides
which of them share a kernel, `trace` writes a group as scalar code, and `domain` tidies its axes.
"""
