"""The pass `fuse`, in five steps.

`roots` finds the values that are computed only once, and `groups` decides which of them share a
kernel. `body` writes a group as scalar code, `domain` tidies its axes, and `kernels` defines each
distinct kernel once.
"""
