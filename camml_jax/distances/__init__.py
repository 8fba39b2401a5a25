"""Few-shot distance completion, in a space whose curvature adapts to each set of objects."""
